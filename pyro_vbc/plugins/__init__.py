"""Finds guides and priors by name or by file, and checks a user's own."""
