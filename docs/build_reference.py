"""Write the API reference, with pdoc: `python docs/build_reference.py [FOLDER]`."""

import sys
from pathlib import Path

import pdoc

MODULES = [
    *("jagged", "jagged.reference"),
    *("optim", "optim.rowmath"),
    *("tbe", "tbe.distributed", "tbe.torch", "tbe.reference"),
]


def members(cls: pdoc.doc.Class) -> list[pdoc.doc.Doc]:
    """pdoc leaves out what comes from a private base class, which here is most of a collection."""
    ours = [m for m in cls.members.values() if m.taken_from[0].partition(".")[0] in MODULES]
    for member in ours:
        if member.name in ("__call__", "__getitem__") and "@public" not in member.docstring:
            member.docstring += "\n@public"
    return sorted(ours, key=lambda member: (member.name != "__init__", member.name != "__call__"))


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "reference"
    pdoc.doc.Class.own_members = property(members)
    pdoc.render.configure(docformat="markdown")
    pdoc.pdoc(*MODULES, output_directory=folder)
    print(folder / "index.html")
