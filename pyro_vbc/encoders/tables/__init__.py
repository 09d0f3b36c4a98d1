"""Encoders of tables and text."""
