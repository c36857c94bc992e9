"""Writes checkpoints in the compressed-tensors layout."""
