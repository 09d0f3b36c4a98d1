"""The stages from examples to a fitted classifier, and the swap that reuses them."""
