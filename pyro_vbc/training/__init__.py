"""The SVI step, the loop around it, checkpoints and data-parallel training."""
