"""What an update hands to a device's kernels."""

from typing import NamedTuple

import numpy as np

from jagged.backend.dtypes import Array
from optim._compiler.fusion import RowStep
from tbe._tables.plan import Group


class GroupStep(NamedTuple):
    group: Group
    how: RowStep
    numbers: tuple[np.float32, ...]  # the rule's run-time values
    gradient: Array  # the output's gradient; under max pooling, one row per id


class Step(NamedTuple):
    groups: list[GroupStep]
    tables: Array  # where the rows to write are, as `Plan.describe` gives it
    number: int  # the rule's t
    limit: float | None  # max_gradient
    status: Array
    strict: bool  # whether a bad id must stop the step
