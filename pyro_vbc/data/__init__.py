"""Users' data: one reader a format, and the schemas that turn it into tensors."""
