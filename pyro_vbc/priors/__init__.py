"""Priors p(z|y), one a file; the file's name is the prior's name."""
