"""Guides q(z|x), one a file. Installed as `pyro_vbc.guides`; the file's name is the guide's name."""
