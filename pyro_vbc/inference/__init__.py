"""What the model is built from: the bases of its parts, distributions, ensembles and the ELBO."""
