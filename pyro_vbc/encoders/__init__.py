"""x -> features. Plain PyTorch, no Pyro."""
