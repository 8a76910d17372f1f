"""The weight decay term of the built-in rules."""

from optim.rowmath import Row, where


def decay(rate: float, w: Row) -> Row:
    """rate * w, except that a rate of 0 does not turn an infinite weight into NaN."""
    return rate * where(rate == 0, 0, w)
