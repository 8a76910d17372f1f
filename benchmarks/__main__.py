"""Run benchmarks, and write their tables into docs/performance.md.

python -m benchmarks              the workloads beside FBGEMM and PyTorch; also the README's table
python -m benchmarks NAME ...     other sections; "all" is every one that needs no GPU
"""

import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.timing import write_between_markers

ROOT = Path(__file__).parent.parent
SECTIONS = [
    "cpu",
    "features",
    "sweeps",
    "pipeline",
    "jagged_ops",
    "losses",
    "attention",
    "models",
    "retrieval",
    "pytorch",
    "torch_models",
    "encoders",
    "quantized",
    "larger_than_memory",
    "sharded",
]


def main() -> None:
    if sys.argv[1:] == ["gpu", "--tiny"]:  # a rehearsal, whose figures mean nothing
        sys.exit(subprocess.run([sys.executable, "-m", "benchmarks.gpu", "--tiny"], cwd=ROOT).returncode)
    names = SECTIONS if sys.argv[1:] == ["all"] else sys.argv[1:] or ["cpu"]
    if unknown := set(names) - {*SECTIONS, "gpu"}:
        sys.exit(f"unknown benchmarks {sorted(unknown)}; choose from {[*SECTIONS, 'gpu']}")
    page = ROOT / "docs" / "performance.md"
    for name in names:
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        if name == "sharded":
            mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
            command = [mpiexec, "-n", "2", *command]
        result = subprocess.run(
            command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True
        ).stdout.strip()
        print(result, end="\n\n")
        write_between_markers(page, name, result)


if __name__ == "__main__":
    main()
