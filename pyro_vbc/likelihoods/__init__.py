"""Likelihoods p(y|x,z)."""
