"""Everything public has a docstring, and an entry in the generated reference."""

import inspect
import subprocess
import sys

import pytest
from support import ROOT

PACKAGES = ("jagged", "optim", "tbe")
SUBMODULES = ("jagged.reference", "optim.rowmath", "tbe.distributed", "tbe.torch", "tbe.reference")


def public(name):
    """A module's classes and functions, and their methods and properties, inherited ones included."""
    module = pytest.importorskip(name, exc_type=ImportError)
    defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == name]
    for key in getattr(module, "__all__", [key for key in defined if not key.startswith("_")]):
        if not callable(value := getattr(module, key)):
            continue
        yield key, value
        ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.split(".")[0] in PACKAGES]
        for attribute in sorted({attribute for base in ours for attribute in vars(base)}):
            member = getattr(value, attribute, None)
            is_public = not attribute.startswith("_") or attribute in ("__call__", "__getitem__")
            if is_public and (inspect.isroutine(member) or isinstance(member, property)):
                yield f"{key}.{attribute}", member


@pytest.mark.parametrize("module", PACKAGES + SUBMODULES)
def test_everything_public_has_a_docstring(module):
    def docstring(name, value):
        """A method may inherit one. A class may not, and the signature that a dataclass is given is none."""
        if inspect.isclass(value):
            return not (value.__doc__ or f"{name}(").startswith(f"{name}(")
        return inspect.getdoc(value)

    found = dict(public(module))
    assert found and [name for name, value in found.items() if not docstring(name, value)] == []


def test_the_reference_has_everything_public(tmp_path):
    pytest.importorskip("pdoc")
    pytest.importorskip("torch")
    subprocess.run([sys.executable, "docs/build_reference.py", tmp_path], cwd=ROOT, check=True)
    for module in PACKAGES + SUBMODULES:
        page = tmp_path.joinpath(*module.split(".")).with_suffix(".html").read_text(encoding="utf-8")
        assert [name for name, _ in public(module) if f'id="{name}"' not in page] == [], module
