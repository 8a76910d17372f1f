"""The weight decay term of the built-in rules."""

from optim.rowmath import Row


def with_decay(x: Row, rate: float, w: Row) -> Row:
    """x + rate * w. A rate of 0 costs the kernel nothing, and does not turn an infinite weight into NaN."""
    return x + rate * w if rate else x
