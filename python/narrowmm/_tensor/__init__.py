"""Quantised tensors: their layouts, and rounding, slicing and packing them."""
