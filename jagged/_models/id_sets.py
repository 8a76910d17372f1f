"""Small hash sets of ids, side by side in one array, for kernels of either device."""

from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline

FREE = -1  # marks a slot that holds no id


@inline
def slot_of(sets: Array, first: int, size: int, id_: int) -> int:
    """Where the set `sets[first:first + size]` holds `id_`, or else would. It must have a free slot."""
    # The masks keep every product within 63 bits, where the simulator and compiled code agree.
    folded = (id_ ^ (id_ >> 31)) & 0x7FFF_FFFF
    slot = first + ((((folded * 0x4F1B_BCDD) & 0x7FFF_FFFF) * size) >> 31)
    while sets[slot] != id_ and sets[slot] != FREE:
        slot = slot + 1 if slot + 1 < first + size else first
    return slot
