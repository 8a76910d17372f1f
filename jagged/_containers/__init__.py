"""Jagged tensors, with their converters and displays."""
