"""Signs that an encoder's first ids are cells of a CSV file that were never parsed."""

import dataclasses
import re

from jagged._columns.strings import Strings
from jagged._ids.index import Index
from jagged._ids.raw import Ids
from jagged.backend.caller import warn

_SAMPLE = 200
_MARKERS = ["NULL", "null", r"\N", "nan", "NaN", "-nan", "N/A", "n/a", "#N/A", "<NA>", "NaT", "NA", "None"]
# Among ids like these, they are Namibia or North America, and the step below "Low".
_GENUINE_BESIDE = {"NA": re.compile("[A-Z]{2,5}"), "None": re.compile("[A-Z][a-z]+")}
# "[deleted]" and "{a GUID}" are no lists. These are: empty, of numbers, with quotes or with commas.
_LIST = re.compile(r"""\[[-\d\s.]*\]|\[['"].*\]|[\[{][^,]*,.*[\]}]""", re.DOTALL)


def _is_joined(cell: str) -> bool:
    """Whether a bar joins parts that look alike, as in "Comedy|Drama" or "N1|N27", but not "auth0|123"."""
    shapes = {re.sub(r"\d+", "0", re.sub(r"\D+", "a", part)) for part in cell.split("|")}
    return " | " not in cell and len(shapes) == 1


def warn_if_suspect(ids: Ids, holder: str) -> None:
    """Give at most one warning about these distinct ids. They may be what was meant, so it is no error."""
    if not isinstance(ids, Strings) or not ids.is_text or not len(ids):
        return
    # Arrow lets broken text through, so the sample is read as bytes.
    as_bytes = dataclasses.replace(ids, is_text=False)
    sample = [cell.decode(errors="replace") for cell in as_bytes[:: len(ids) // _SAMPLE + 1]]
    causes = []
    short = ids[ids.ends - ids.starts <= max(map(len, _MARKERS))]
    found = Index.of(Strings.from_objects(_MARKERS, True)).find(short)
    for marker in (_MARKERS[row - 1] for row in found[found > 0]):
        peer = _GENUINE_BESIDE.get(marker)
        if not peer or not any(peer.fullmatch(cell) for cell in sample if cell != marker):
            causes.append(f"the text {marker!r}; if it stands for a missing value, replace it with null")
            break
    joined = [cell for cell in sample if "|" in cell and _is_joined(cell)]
    if 10 * len(joined) >= len(sample):
        causes.append(f"cells such as {joined[0][:40]!r}; if each holds several ids, split them at '|'")
    lists = [cell for cell in sample if _LIST.fullmatch(cell)]
    if 2 * len(lists) >= len(sample):
        causes.append(f"cells such as {lists[0][:40]!r}; if they are lists, parse them first (json.loads)")
    if causes:
        warn(f"{holder} has among its ids {'. It also has '.join(causes)}", UserWarning)
