"""Jagged data: containers, operations and converters."""

from jagged.backend.threads import get_num_threads, set_num_threads

__all__ = ["get_num_threads", "set_num_threads"]
