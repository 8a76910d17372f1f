"""The CUDA kernels. Internal; `tbe.cpu` has the same files and the same entry points."""

from tbe.cuda.forward import lookup
from tbe.cuda.group import group_by_row, renumber
from tbe.cuda.update import STOPS_ITSELF, prepare_update

__all__ = ["STOPS_ITSELF", "group_by_row", "lookup", "prepare_update", "renumber"]
