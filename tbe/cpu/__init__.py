"""The CPU kernels. Internal; `tbe.cuda` has the same stages under the same names."""

from tbe.cpu.forward import pool_bags
from tbe.cpu.renumber import renumber
from tbe.cpu.update import compile_step_runs, group_by_row

__all__ = ["compile_step_runs", "group_by_row", "pool_bags", "renumber"]
