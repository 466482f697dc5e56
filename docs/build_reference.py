"""Write reference.md from the docstrings: python docs/build_reference.py."""

import ast
import inspect
import itertools
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import jaxmdp

PAGE = pathlib.Path(__file__).with_name("reference.md")
_INTRODUCTION = "Built from the docstrings by `python docs/build_reference.py`."


def reference() -> str:
    """The page."""
    parts = ["# API reference", _INTRODUCTION]
    for module in jaxmdp, jaxmdp.learn, jaxmdp.problems, jaxmdp.plot:
        parts += [f"## {module.__name__}", _markdown(module)]
        for name in sorted(module.__all__, key=str.lower):
            if not inspect.ismodule(found := getattr(module, name)):
                parts += _describe(name, found)
    return "\n\n".join(parts) + "\n"


def _describe(name: str, found: Any) -> Iterator[str]:
    yield f"### {name}"
    is_made_by_users = found in (jaxmdp.MDP, jaxmdp.MRP, jaxmdp.Sparse) or jaxmdp.Solver in getattr(
        found, "__mro__", ()
    )
    if not inspect.isclass(found) or is_made_by_users:
        yield _call(name, found)
    yield _markdown(found)
    if not inspect.isclass(found):
        return
    if members := "\n".join(_members(found)):
        yield members
    for own, method in vars(found).items():
        if isinstance(method, classmethod) and not own.startswith("_"):
            yield from _describe(f"{name}.{own}", getattr(found, own))


def _call(name: str, function: Any) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([x.replace(annotation=x.empty) for x in parameters])
    return f"`{name}{bare}`"


def _markdown(documented: Any) -> str:
    text = re.sub(r"^(Args|Raises):$", r"\1:\n", inspect.getdoc(documented) or "", flags=re.M)
    return re.sub(
        r"^ {8}", "  ", re.sub(r"^ {4}([\w*]+): ", r"- `\1`: ", text, flags=re.M), flags=re.M
    )


def _members(cls: type) -> Iterator[str]:
    """The fields, properties and methods of a result or a model, with the text after each."""
    if jaxmdp.Solver in cls.__mro__[1:] or cls is jaxmdp.Sparse:
        return
    for owner in (x for x in reversed(cls.__mro__) if x.__module__.startswith("jaxmdp")):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
        for node, following in itertools.pairwise([*definition.body, None]):
            text = following.value.value if isinstance(following, ast.Expr) else ""
            if isinstance(node, ast.FunctionDef):
                name, text = node.name, ast.get_docstring(node) or ""
                if isinstance(vars(owner)[name], classmethod):
                    continue
            elif isinstance(node, ast.AnnAssign | ast.Assign):
                name = (node.targets[0] if isinstance(node, ast.Assign) else node.target).id
            else:
                continue
            if not name.startswith("_"):
                yield f"- `.{name}`" + (f": {' '.join(text.split())}" if text else "")


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
