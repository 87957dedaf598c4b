"""Tensors and processes. Nothing here knows the method."""
