"""Signs that text is not the id that it stands for, as CSV files and warehouse exports leave them.

Both ends of every string are looked at, and the inside of a few. Only if that finds something is the
evidence weighed, on a sample. This is NumPy, since a kernel would take a second to compile.
"""

import re

import numpy as np

from jagged._columns.column import Column
from jagged._columns.strings import Strings

_SAMPLE = 32
_LONGEST = 400  # bytes read of one string
_MOST_ZEROS = 32  # after the point of a float
_MARKERS = ["", "nan", "NaN", "-nan", "-NaN", "NULL", "null", "None", r"\N"]
_MARKERS += ["NA", "N/A", "n/a", "#NA", "#N/A", "<NA>", "NaT"]
_WORDS = np.array([int.from_bytes(b"\1" + marker.encode()) for marker in _MARKERS])
# Among values like these, or alone, they are Namibia or North America, and the step below "Low".
_GENUINE_BESIDE = {"NA": re.compile("[A-Z]{2,5}"), "None": re.compile("[A-Z][a-z]+")}
_PLAIN, _BRACKETED, _FLOAT, _PADDED, _MARKER = range(5)  # marker i is _MARKER + i
# Anything but words and the signs of paths and addresses; but of points only ".0", and of spaces only those
# after a digit or at an end. One set of characters comes first, because a search skips quickly to that.
_UNUSUAL = re.compile(r"[^\w\-:/@\x01]((?<![. ])|(?<=\.)0|(?<=[\d\x01] )|(?<= )\x01)")
# In strings that each follow a zero byte: none counts at the start, and a space only after a digit.
_SEPARATOR = re.compile(rb"[|,;\t ](?<!\0.)((?<! )|(?<=\d ))")
# By separator, the signs of prose, web addresses, headers, sums of money and digits in groups.
_NO_LIST = {"|": r" \||\| ", ";": "[ /=]", ",": r"[ /=$£€]|\b0\d", "\t": " ", " ": r"\b0\d"}
_PADDING = " \t\r\n\0\xa0\ufeff"


def _is_one_of(characters: bytes) -> np.ndarray:
    """A table by byte."""
    return np.isin(np.arange(256), list(characters))


_OPENS_A_LIST = _is_one_of(b"[{(")
_OPENS_A_MARKER = _is_one_of("".join(marker[:1] for marker in _MARKERS).encode())


def _classify(strings: Strings) -> np.ndarray:
    """A code for each string, from the bytes at its ends. Later signs outrank earlier ones."""
    starts, ends, sizes = strings.starts, strings.ends, strings.ends - strings.starts
    data = strings.data if len(strings.data) else np.zeros(1, np.uint8)

    def byte_at(places: np.ndarray) -> np.ndarray:
        return data.take(places, mode="clip")

    first, last = byte_at(starts), byte_at(ends - 1)
    codes = _OPENS_A_LIST.take(first) * np.uint8(_BRACKETED)

    codes[(byte_at(ends - 3) == ord("+")) & (sizes > 6)] = _FLOAT
    (zeros,), back = (last == ord("0")).nonzero(), 2
    while len(zeros := zeros[sizes[zeros] >= back]) and back < _MOST_ZEROS:
        before = byte_at(ends[zeros] - back)
        codes[zeros[before == ord(".")]] = _FLOAT
        zeros, back = zeros[before == ord("0")], back + 1

    codes[np.minimum(first, last) <= ord(" ")] = _PADDED
    # In UTF-8 a byte order mark starts with EF BB, and a no-break space is C2 A0.
    if len(wide := np.flatnonzero((np.maximum(first, last) >= 0xA0) & (sizes > 1))):
        head = first[wide].astype(np.uint16) << 8 | byte_at(starts[wide] + 1)
        tail = byte_at(ends[wide] - 2).astype(np.uint16) << 8 | last[wide]
        codes[wide[(head == 0xEFBB) | (head == 0xC2A0) | (tail == 0xC2A0)]] = _PADDED

    if len(short := np.flatnonzero((sizes <= 4) & (_OPENS_A_MARKER.take(first) | (sizes == 0)))):
        words = np.ones(len(short), np.int64)
        for place in range(4):
            words = np.where(place < sizes[short], words << 8 | byte_at(starts[short] + place), words)
        which, markers = (words[:, None] == _WORDS).nonzero()
        codes[short[which]] = _MARKER + markers
    return codes


def _has_separators(strings: Strings, places: np.ndarray) -> bool:
    data, spans = strings.data.data, zip(strings.starts[places].tolist(), strings.ends[places].tolist())
    return bool(_SEPARATOR.search(b"\0".join([b"", *[data[start:end][:_LONGEST] for start, end in spans]])))


def is_beyond_doubt(texts: list[str]) -> bool:
    """A quick test for a few strings, which passes none that `doubt_about_text` would judge."""
    return set(texts).isdisjoint(_MARKERS) and not _UNUSUAL.search("\x01".join(["", *texts, ""]))


def doubt_about_text(column: Column, strings: Strings, rows: np.ndarray | None = None) -> str | None:
    """What looks wrong with a column's strings, which an encoder may have mapped to `rows`."""
    codes, step = _classify(strings), len(strings) // _SAMPLE | 1
    separated = _has_separators(strings, np.flatnonzero(codes[::step] == _PLAIN) * step)
    if not separated and not np.count_nonzero(codes):
        return None
    if column.lengths is not None and codes.max() >= _MARKER:  # "null" among other words is a word
        lengths = column.values_per_sample()
        codes[(codes >= _MARKER) & np.repeat(lengths > 1, lengths)] = _PLAIN
    found = np.bincount(codes[codes != _PLAIN]).nonzero()[0].tolist()

    def read(places: slice | np.ndarray) -> dict[str, int]:
        """The row of each text; without an encoder, a number of its own."""
        texts = _texts(strings, places)
        return dict(zip(texts, map(hash, texts) if rows is None else rows[places].tolist()))

    sample = read(slice(None, None, step))
    doubt = _missing([_MARKERS[code - _MARKER] for code in found if code >= _MARKER], sample)
    if strings.is_text:
        if not doubt and _BRACKETED in found:
            doubt = _written_lists(sample)
        if not doubt and separated:
            doubt = _separated(sample)
        for code, judge in ((_PADDED, _padded), (_FLOAT, _floats)):
            if not doubt and code in found:
                doubt = judge(read(np.flatnonzero(codes == code)[:_SAMPLE]), sample)
    return doubt


def _texts(strings: Strings, places: slice | np.ndarray) -> list[str]:
    """A long string loses its middle."""
    data, texts = strings.data.data, []
    for start, end in zip(strings.starts[places].tolist(), strings.ends[places].tolist()):
        text = str(data[start : min(end, start + _LONGEST)], "utf-8", "replace")
        texts.append(text if end - start <= _LONGEST else text + str(data[end - 8 : end], "utf-8", "replace"))
    return texts


def _missing(markers: list[str], sample: dict[str, int]) -> str | None:
    for marker in markers:
        peer, others = _GENUINE_BESIDE.get(marker), sample.keys() - {marker}
        if not peer or (others and not any(map(peer.fullmatch, others))):
            return (
                f"holds the text {marker!r}, which counts as an id, though some readers take it for a "
                "missing value; if it is one, replace it with null (in pyarrow.csv: "
                "strings_can_be_null=True; in Polars: null_values)"
            )
    return None


def _written_lists(sample: dict[str, int]) -> str | None:
    # "[deleted]" and "{a GUID}" are no lists. These are: empty, of numbers, with quotes or with commas.
    clear = any(re.fullmatch(r"""[\[{]([-\d\s.]*|['"].*)[\]}]|[\[{(].*,.*[\]})]""", x, re.S) for x in sample)
    enclosed = sum(text[:1] + text[-1:] in ("[]", "{}", "()") for text in sample)
    points = all(re.fullmatch(r"\(-?\d+\.\d+, ?-?\d+\.\d+\)", text) for text in sample)  # on a map
    if clear and 2 * enclosed >= len(sample) and not points:
        return (
            "holds lists written as text, such as '[1, 2]', and each whole cell counts as one id; parse "
            "them into lists first (json.loads or ast.literal_eval), or keep them in Parquet"
        )
    return None


def _separated(sample: dict[str, int]) -> str | None:
    """Titles, addresses and compound keys have separators too, but their parts keep their places."""
    for separator in _NO_LIST:
        cells = [[part.strip() for part in text.split(separator)] for text in sample if separator in text]
        cells = [cell for cell in cells if len(set(cell)) > 1 or cell[0][-1:].isdigit()]  # "Tora, Tora, Tora"
        if not cells or 10 * len(cells) < len(sample):
            continue
        if separator == " " and not all(part[-1:].isdigit() for cell in cells for part in cell):
            continue
        alone = {text for text in sample if text and separator not in text}
        firsts, laters = [cell[0] for cell in cells], [part for cell in cells for part in cell[1:]]
        heads, tails = set(firsts), set(laters)
        movers = (heads & tails) | (alone & heads) | (alone & tails)
        moving = 2 * sum(map(movers.__contains__, firsts + laters)) > len(firsts) + len(laters)
        # Ids may never recur, but their number varies, and they are of one kind, unlike "iPhone12,1".
        varying = alone or len(set(map(len, cells))) > 1
        alike = any(map(str.isdigit, firsts)) or not any(map(str.isdigit, laters))
        if moving or (varying and alike and not re.search(_NO_LIST[separator], "\n".join(sample))):
            return (
                f"seems to hold several ids in a cell, joined by {separator!r}, but each whole cell counts "
                f"as one id; split them into lists first, as with .str.split({separator!r})"
            )
    return None


def _twins(suspects: dict[str, int], clean: list[str], sample: dict[str, int]) -> set[bool]:
    """For the suspects whose clean spelling occurs too: whether the two have different rows."""
    return {sample[text] != row for text, row in zip(clean, suspects.values()) if text in sample}


def _padded(suspects: dict[str, int], sample: dict[str, int]) -> str | None:
    suspects = {text: row for text, row in suspects.items() if text != text.strip(_PADDING)}
    twins = _twins(suspects, [text.strip(_PADDING) for text in suspects], sample)
    # A stray space after a title is ordinary. Around a code, or around most values, it is not.
    codes = not any(" " in text.strip(_PADDING) for text in sample)
    most = 2 * sum(text != text.strip(_PADDING) for text in sample) > len(sample)
    marked = any(text.startswith("\ufeff") for text in suspects)
    if suspects and (any(twins) if twins else codes or most or marked):
        return (
            "holds text with white space or a byte order mark around it, which makes it another id than the "
            "bare text; strip it (and read files with encoding='utf-8-sig')"
        )
    return None


def _floats(suspects: dict[str, int], sample: dict[str, int]) -> str | None:
    suspects = {x: row for x, row in suspects.items() if re.fullmatch(r"-?\d+\.(0+|\d+[eE]\+\d\d)", x)}
    twins = _twins(suspects, [text.partition(".")[0] for text in suspects], sample)
    # Versions and ratings are short, and come with other fractions.
    fractions = any(re.fullmatch(r"-?\d+\.\d*[1-9]\d*", text) for text in sample)
    long = any(re.match(r"-?\d{3}|.*\+", text) for text in suspects)
    if any(twins) if twins else long and not fractions:
        return (
            "holds integers written as floats, such as '19119.0', which is another id than '19119' and may "
            "be rounded; keep the column as integers (in pandas: dtype='Int64') before it becomes text"
        )
    return None
