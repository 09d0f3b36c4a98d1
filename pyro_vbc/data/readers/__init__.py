"""Readers, one format a file. Each turns a file into `Examples`; `sources` picks the reader."""
