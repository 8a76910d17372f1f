"""What `jagged` offers `optim` and `tbe`, beside `jagged.backend`. Not public."""

from jagged._arguments import as_array, as_size

__all__ = ["as_array", "as_size"]
