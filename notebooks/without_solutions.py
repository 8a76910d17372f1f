"""Copy the course into a new folder, without the solutions, to hand to students."""

import argparse
import json
import shutil
from pathlib import Path

COURSE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder that does not exist yet")
    folder = parser.parse_args().folder
    if folder.exists():  # It may hold somebody's answers, or be the course itself.
        parser.error(f"{folder} exists already; name a new folder")
    folder.mkdir(parents=True)

    shutil.copy(COURSE / "README.md", folder)
    for path in COURSE.glob("*.ipynb"):
        notebook = json.loads(path.read_text(encoding="utf-8"))
        cells = notebook["cells"]
        notebook["cells"] = [cell for cell in cells if "solution" not in cell["metadata"].get("tags", [])]
        (folder / path.name).write_text(json.dumps(notebook, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
