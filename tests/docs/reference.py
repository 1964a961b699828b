"""Makes docs/api.md from the docstrings, without importing anything: python -m tests.docs.reference"""

import re
import textwrap

import griffe

from tests.support import ROOT

PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """# API reference

Every public name, with its docstring. `python -m tests.docs.reference` writes this page. The other pages explain
the behaviour in full; start with the [tutorial](tutorial.md).
"""
#: The public names of those modules that have no `__all__`.
MODULES = {
    "dataset_client": None,
    "dataset_client.torch": None,
    "dataset_client.torch.lightning": ["DataPosition"],
    "dataset_client.torch.accelerate": ["Loader"],
    "dataset_client.torch.transformers": ["Trainer"],
    "dataset_client.jax": None,
    "dataset_client.tpu": None,
    "dataset_client.ray": ["start", "stop"],
    "dispatcher": None,
    "worker": None,
}


def public():
    """The module, name and object of each. One that two modules export comes once."""
    loader, seen = griffe.GriffeLoader(search_paths=[ROOT], allow_inspection=False), set()
    for package in ("dataset_core", "dataset_client", "dispatcher", "worker"):
        loader.load(package)
    for path, names in MODULES.items():
        module = loader.modules_collection[path]
        found = {name: _target(module[name]) for name in map(str, names or module.exports)}
        # Functions first, and errors last.
        for name in sorted(found, key=lambda name: (name.endswith("Error"), found[name].is_class, name.lower())):
            if found[name].path not in seen:
                seen.add(found[name].path)
                yield path, name, found[name]


def _target(member):
    return member.final_target if member.is_alias else member


def _call(name, parameters):
    words, starred = [], False
    for each in (each for each in parameters if each.name not in ("self", "cls")):
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        words += ["*"] * (each.kind.value == "keyword-only" and not starred)
        starred |= stars == "*" or each.kind.value == "keyword-only"
        words.append(stars + each.name + (f"={each.default}" if each.default is not None and not stars else ""))
    return f"{name}({', '.join(words)})"


def _prose(docstring):
    parts = []
    for paragraph in docstring.value.split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if heading == "Example:":
            parts.append(f"```text\n{textwrap.dedent(body)}\n```")
        elif heading in ("Args:", "Attributes:", "Raises:"):
            parts += [
                heading.replace("Args", "Arguments"),
                re.sub(r"(?m)^([\w*]+):", r"- `\1`:", textwrap.dedent(body)),
            ]
        else:
            parts.append(paragraph)
    return "\n\n".join(parts)


def _entry(name, found):
    parts = [f"### {name}"]
    if found.is_function or (found.parameters and not name.endswith(("Error", "Pipeline"))):
        parts.append(f"`{_call(name, found.parameters)}`")
    parts.append(_prose(found.docstring))
    for member in map(_target, found.all_members.values()) if found.is_class else ():
        if member.docstring and not member.name.startswith("_"):
            title = _call(member.name, member.parameters) if member.is_function else member.name
            parts += [f"#### {name}.{member.name}", *[f"`{title}`"] * member.is_function, _prose(member.docstring)]
    return "\n\n".join(parts)


def text():
    sections = {}
    for module, name, found in public():
        sections.setdefault(module, [f"## {module}"]).append(_entry(name, found))
    links = ", ".join(f"[{module}](#{module.replace('.', '')})" for module in sections)
    return "\n\n".join([f"{INTRODUCTION}\n{links}", *("\n\n".join(parts) for parts in sections.values())]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
