"""What `optim` offers `tbe`. Not public."""

from optim._compiler.fusion import (
    STATE,
    RowStep,
    describe_table,
    load_step,
    prefetch_step,
    row_step,
    step_row,
)
from optim._compiler.state import zero_state
from optim._compiler.tracing import Program, TracedRule, is_built_in, overwriting, trace
from optim._optimizer import settings_of
from optim._sparse_gradient import check_fits, trusted_gradient
from optim._step import Target, Written, spans_of

__all__ = [
    "STATE", "Program", "RowStep", "Target", "TracedRule", "Written", "check_fits", "describe_table",
    "is_built_in", "load_step", "overwriting", "prefetch_step", "row_step", "settings_of", "spans_of",
    "step_row", "trace", "trusted_gradient", "zero_state",
]  # fmt: skip
