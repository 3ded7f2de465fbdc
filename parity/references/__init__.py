"""A user's own PyTorch reference as an op: its tensors, its hard inputs and their truth."""
