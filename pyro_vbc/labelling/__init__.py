"""Helps people label: which rows to ask about, which look like new classes, and which labels look wrong."""
