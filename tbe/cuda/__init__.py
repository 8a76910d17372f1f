"""The CUDA kernels. Internal; `tbe.cpu` has the same stages under the same names."""

from tbe.cuda.forward import pool_bags
from tbe.cuda.group import group_by_row, renumber
from tbe.cuda.update import compile_step_runs

__all__ = ["compile_step_runs", "group_by_row", "pool_bags", "renumber"]
