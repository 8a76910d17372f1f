"""How contenders are timed, and how results are printed."""

import re
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from benchmarks.workloads import BATCHES

PAUSE = 0.03  # lets the previous contender's idle threads stop spinning


def race(
    contenders: dict[str, Callable[[int], object]],
    rounds: int = 15,
    seconds: float = 0.03,
    pause: float = PAUSE,
) -> dict[str, float]:
    """The median seconds per call. Contenders alternate, and each is called with batch numbers in turn."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        for batch in range(BATCHES):
            call(batch)
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(pause)
            call(BATCHES - 1)  # wakes the contender's threads
            calls, start = 0, time.perf_counter()
            while not calls or time.perf_counter() - start < seconds:
                for batch in range(BATCHES):
                    call(batch)
                calls += BATCHES
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(values) for name, values in times.items()}


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms"


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def write_headline(label: str, ratios: Sequence[float]) -> None:
    """Rewrite the row of the README's table that has this label."""
    readme = Path(__file__).parent.parent / "README.md"
    row = f"| {label} | {statistics.geometric_mean(ratios):.1f}x | {min(ratios):.1f}x |"
    text = re.sub(rf"(?m)^\| {re.escape(label)} \|.*$", row, readme.read_text("utf-8"))
    readme.write_text(text, "utf-8", newline="\n")


def write_between_markers(page: Path, name: str, text: str) -> None:
    before, _, after = re.split(
        rf"(?s)(?<=<!-- {name} -->)(.*)(?=<!-- end {name} -->)", page.read_text("utf-8")
    )
    page.write_text(f"{before}\n{text}\n{after}", "utf-8", newline="\n")
