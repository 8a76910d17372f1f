"""Everything public has a docstring, a readable signature, and an entry in the site's reference."""

import contextlib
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


@pytest.mark.parametrize("module", PACKAGES + SUBMODULES)
def test_help_shows_real_parameters_and_short_types(module):
    unreadable = []
    for name, value in public(module):
        if isinstance(value, property):
            continue
        with contextlib.suppress(ValueError):  # A built-in base class may have no signature.
            parameters = inspect.signature(value).parameters.values()
            named = [
                p for p in parameters if p.name != "self" and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            ]
            hidden = not named and any(p.kind is p.VAR_KEYWORD for p in parameters)
            if max(map(len, map(str, parameters)), default=0) > 100 or (hidden and inspect.isclass(value)):
                unreadable.append(name)
    assert unreadable == []


def test_the_site_has_everything_public(tmp_path):
    pytest.importorskip("mkdocs")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-q", "-d", tmp_path], cwd=ROOT, check=True)
    for module in PACKAGES + SUBMODULES:
        page = (tmp_path / "reference" / f"{module}.html").read_text(encoding="utf-8")
        assert [name for name, _ in public(module) if f'id="{module}.{name}"' not in page] == [], module
