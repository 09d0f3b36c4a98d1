"""Small helpers for devices, files and printed numbers."""
