"""The built-in optimizers, a short file each."""
