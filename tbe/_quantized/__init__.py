"""Tables of 8, 4 or 2 bits per element, for inference."""
