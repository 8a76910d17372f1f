"""The CPU kernels. Internal; `tbe.cuda` has the same files and the same entry points."""

from tbe.cpu.forward import lookup
from tbe.cpu.group import group_by_row, renumber
from tbe.cpu.update import STOPS_ITSELF, prepare_update

__all__ = ["STOPS_ITSELF", "group_by_row", "lookup", "prepare_update", "renumber"]
