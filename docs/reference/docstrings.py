"""Make the site show docstrings as `help()` does."""

import re

import griffe

_EXAMPLE = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.DOTALL | re.MULTILINE)


class FenceExamples(griffe.Extension):
    """Markdown would take `>>>` for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)


class InheritDocstrings(griffe.Extension):
    """The site leaves out what has no docstring, so an override or a method's second name borrows one."""

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        for name, member in cls.members.items():
            if member.is_alias or member.docstring:
                continue
            if member.is_function:
                sources = [base.members.get(name) for base in cls.mro()]
            elif member.is_attribute and "class-attribute" in member.labels:  # as in `apply = update`
                sources = [cls.members.get(str(member.value))]
            else:
                continue
            docstrings = [source.docstring for source in sources if source and source.docstring]
            if docstrings:
                member.docstring = docstrings[0]
