"""Write the API reference, with pdoc: `python docs/build_reference.py [FOLDER]`."""

import ast
import sys
import textwrap
import warnings
from inspect import Parameter
from pathlib import Path

import pdoc
from pdoc.doc import Class, Doc, Function, Module, Variable

PACKAGES = ["jagged", "optim", "tbe"]
SUBMODULES = ["jagged.reference", "optim.rowmath", "tbe.distributed", "tbe.torch", "tbe.reference"]
# Docstrings that come from `NamedTuple` and `torch.nn.Module`, and say nothing.
BOILERPLATE = ("Alias for field", "Create new instance", "Initialize internal Module")


class Verbatim(str):
    __repr__ = str.__str__


def written_types(source: str) -> dict[str, Verbatim]:
    """The annotations of a function, or of a class's fields. Evaluated, `ArrayLike` fills lines."""
    nodes = ast.parse(textwrap.dedent(source)).body[:1]
    if nodes and isinstance(nodes[0], ast.FunctionDef):
        pairs = [(n.arg, n.annotation) for n in ast.walk(nodes[0].args) if isinstance(n, ast.arg)]
        pairs.append(("return", nodes[0].returns))
    else:
        fields = [n for node in nodes for n in getattr(node, "body", []) if isinstance(n, ast.AnnAssign)]
        pairs = [(ast.unparse(field.target), field.annotation) for field in fields]
    return {name: Verbatim(ast.unparse(node).strip("'")) for name, node in pairs if node}


def tidy(doc: Doc, fields: dict[str, Verbatim]) -> None:
    if doc.docstring.startswith(BOILERPLATE):
        doc.docstring = ""
    if isinstance(doc, Class):
        # pdoc leaves out what comes from a private base class, which is most of a collection.
        ours = [member for member in doc.members.values() if member.taken_from[0].split(".")[0] in PACKAGES]
        doc.own_members = sorted(ours, key=lambda m: (m.name != "__init__", isinstance(m, Variable), m.name))
        doc.bases = [base for base in doc.bases if base[1] in ("Encoder", "Optimizer", "dict")]
        own_fields = written_types(doc.source)
        for member in ours:
            tidy(member, own_fields)
    elif isinstance(doc, Function):
        types = (written_types(doc.source) or fields) | {"self": Parameter.empty}
        parameters = doc.signature.parameters.values()
        doc.signature = doc.signature.replace(
            parameters=[p.replace(annotation=types.get(p.name, p.annotation)) for p in parameters]
        )
        if "Symbol" in str(doc.signature.return_annotation):  # other results stay evaluated, to be links
            doc.signature = doc.signature.replace(return_annotation=types["return"])
        doc.decorators = [name for name in doc.decorators if name != "@follows_data"]
        if doc.name in ("__call__", "__getitem__"):
            doc.docstring += "\n@public"
    elif isinstance(doc, Variable) and doc.name in fields:
        doc.annotation_str = f": {fields[doc.name]}"


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "reference"
    warnings.filterwarnings("ignore", "Error parsing type annotation")  # they are shown as written
    for name in PACKAGES + SUBMODULES:
        for doc in Module.from_name(name).members.values():
            tidy(doc, {})
    pdoc.render.configure(docformat="markdown")
    pdoc.pdoc(*PACKAGES, *SUBMODULES, output_directory=folder)
    print(folder / "index.html")
