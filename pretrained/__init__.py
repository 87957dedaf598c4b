"""Hugging Face models, in and out."""

from pretrained.loading import find_model, load_model

__all__ = ["find_model", "load_model"]
