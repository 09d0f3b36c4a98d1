"""Hands a fitted classifier to the tools that serve models."""
