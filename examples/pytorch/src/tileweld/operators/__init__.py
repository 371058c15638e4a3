"""A file for each operator: how its outputs are shaped, its plain PyTorch, and its function."""
