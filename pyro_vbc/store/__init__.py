"""A classifier on disk: the run folder, its migrations, and ONNX."""
