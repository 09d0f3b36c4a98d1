"""Likelihoods p(y|x,z). For one class a row, the file's name is the likelihood's name."""
