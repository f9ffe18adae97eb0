"""Write docs/api.md from the signatures and docstrings of the public names: `python3 dev.py docs`."""

import annotationlib
import ast
import enum
import functools
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import jaxmarkov as jm

OUTPUT_PATH = Path(__file__).with_name("api.md")
_HEADER = "# API reference\n\nGenerated from the docstrings by `python3 dev.py docs`."
_MODULE_PATHS = {
    "jaxmarkov.study": "jaxmarkov.study",
    "jm.plots": "jaxmarkov.report.plots",
    "jm.core": "jaxmarkov.core",
}
_INTERNAL_FIELDS = {"bound", "solution", "refits", "chains", "draw_method", "plan", "totals"}
_INTERNAL_METHODS = {"build_sections"}


def format_docstring(docstring: str | None) -> str:
    """Return Markdown: `Args:` becomes a list, and doctests become code blocks."""
    paragraphs = []
    for paragraph in inspect.cleandoc(docstring or "").split("\n\n"):
        heading, _, body = paragraph.partition("\n")
        if paragraph.startswith(">>>"):
            paragraphs.append(f"```pycon\n{paragraph}\n```")
        elif heading in ("Args:", "Attributes:"):
            items = re.sub(r"(?m)^([\w*][\w*, ]*):", r"- `\1`:", textwrap.dedent(body))
            paragraphs.append(items.replace("\n    ", "\n  "))
        else:
            paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def get_signature(function: Callable[..., object]) -> inspect.Signature:
    """Return the signature with its annotations as text, and without `self`."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return signature.replace(
        parameters=[item for item in signature.parameters.values() if item.name != "self"]
    )


def format_signature(name: str, function: Callable[..., object]) -> str:
    """Return a code block. Its language tag is `py`, since the tests execute `python` blocks."""
    text = get_signature(function).format(max_width=105 - len(name), quote_annotation_strings=False)
    text = re.sub(r"<function (\S+) at \w+>", r"\1", text)
    text = re.sub(r"<[^<>]* at 0x\w+>", "...", text)
    return f"```py\n{name}{text}\n```"


def list_fields(cls: type) -> Iterator[str]:
    """Yield a list item for each field or enum member that `cls` declares, with its inline comment."""
    source = textwrap.dedent(inspect.getsource(cls))
    lines = source.splitlines()
    for node in ast.parse(source).body[0].body:
        if isinstance(node, ast.AnnAssign):
            name = node.target.id
            label = f"{name}: {ast.unparse(node.annotation)}"
        elif isinstance(node, ast.Assign) and issubclass(cls, enum.Enum):
            name = label = node.targets[0].id
        else:
            continue
        if not name.startswith("_") and name not in _INTERNAL_FIELDS:
            comment = lines[node.end_lineno - 1].partition("  # ")[2]
            yield f"- `{label}`" + (f": {comment}" if comment else "")


def list_members(cls: type) -> dict[str, object]:
    """Return the public methods and properties that the package defines for `cls`, by name."""
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("jaxmarkov")]
    members = {name: member for base in bases for name, member in vars(base).items()}
    return {
        name: member
        for name, member in sorted(members.items())
        if not name.startswith("_")
        and name not in _INTERNAL_METHODS
        and (inspect.isfunction(member) or isinstance(member, property | functools.cached_property))
    }


def format_class(name: str, cls: type, documented: set[object]) -> Iterator[str]:
    """Yield the paragraphs of a class. Members in `documented` are only named; the others are added."""
    yield format_docstring(cls.__doc__)
    constructor = vars(cls).get("__init__")
    if inspect.isfunction(constructor) and constructor.__code__.co_filename.endswith(".py"):
        yield format_signature(name, constructor).replace(" -> None", "")
        yield format_docstring(constructor.__doc__)
    bases = [base for base in reversed(cls.__mro__) if base.__module__.startswith("jaxmarkov")]
    attributes = list(dict.fromkeys(item for base in bases for item in list_fields(base)))
    methods = []
    inherited = []
    for member_name, member in list_members(cls).items():
        if member in documented:
            inherited.append(f"`{member_name}`")
        elif inspect.isfunction(member):
            methods += [
                format_signature(f"{cls.__name__}.{member_name}", member),
                format_docstring(member.__doc__),
            ]
        else:
            getter = member.fget if isinstance(member, property) else member.func
            summary = " ".join(format_docstring(getter.__doc__).partition("\n\n")[0].split())
            attributes.append(f"- `{member_name}: {get_signature(getter).return_annotation}`: {summary}")
        documented.add(member)
    yield "\n".join(attributes)
    yield from methods
    if inherited:
        yield f"Shared with a class above: {', '.join(inherited)}."


def format_object(name: str, value: object, documented: set[object]) -> Iterator[str]:
    """Yield the paragraphs of a function, class, module or constant."""
    yield f"### `{name}`"
    if isinstance(value, ModuleType):
        yield format_docstring(value.__doc__)
        for member_name, member in vars(value).items():
            if (
                callable(member)
                and not member_name.startswith("_")
                and getattr(member, "__module__", None) == value.__name__
            ):
                yield from format_object(f"{name}.{member_name}", member, documented)
    elif inspect.isclass(value):
        yield from format_class(name, value, documented)
    elif callable(value):
        yield format_signature(name, value)
        yield format_docstring(value.__doc__)
    else:
        yield f"```text\n{textwrap.fill(repr(value), 105)}\n```"


def find_result_classes(exports: list[object]) -> list[type]:
    """Return the classes that `exports` or their methods return, transitively, in order of discovery."""
    modules = [
        importlib.import_module(module.name)
        for module in pkgutil.walk_packages(jm.__path__, "jaxmarkov.")
        if module.name.split(".")[1] not in ("__main__", "cli", "core", "report")
    ]
    classes = {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if inspect.isclass(value) and value.__module__ == module.__name__ and not name.startswith("_")
    }
    queue = list(exports)
    for value in queue:
        for function in filter(
            inspect.isfunction, list_members(value).values() if inspect.isclass(value) else [value]
        ):
            namespace = vars(sys.modules[function.__module__])
            for name in re.findall(r"\w+", str(get_signature(function).return_annotation)):
                if name in classes and (cls := namespace.get(name, classes[name])) not in queue:
                    queue.append(cls)
    return queue[len(exports) :]


def render_reference() -> str:
    """Return the text of docs/api.md."""
    exports = {f"jm.{name}": getattr(jm, name) for name in jm.__all__ if f"jm.{name}" not in _MODULE_PATHS}
    sections = {
        "`import jaxmarkov as jm`": exports,
        "Results": {cls.__name__: cls for cls in find_result_classes(list(exports.values()))},
    }
    for prefix, path in _MODULE_PATHS.items():
        module = importlib.import_module(path)
        sections[f"`{prefix}`"] = {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    paragraphs = [_HEADER]
    documented: set[object] = set()
    for title, objects in sections.items():
        paragraphs.append(f"## {title}")
        for name, value in objects.items():
            paragraphs += format_object(name, value, documented)
    return "\n\n".join(filter(None, paragraphs)) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
