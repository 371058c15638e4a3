"""What the longer operators compute, in PyTorch's own, for tensors that are not on a GPU."""
