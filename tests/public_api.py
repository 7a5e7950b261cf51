"""The public surface as lines of text. ``python tests/public_api.py`` records additions to it."""

import ast
import enum
import importlib
import inspect
import re
import sys
import textwrap
from functools import cache
from pathlib import Path

import typer

from anyquant.registry import hookspecs
from anyquant_plugins.models.cli.commands import app

SNAPSHOT = Path(__file__).parent / "core" / "public_api.txt"
MODULES = ["anyquant", "anyquant.extend", "anyquant.testing", "anyquant_backends.toolkit"]
ABSTRACT = " abstract"


def surface():
    """Each public name, with its parameters in brackets or its value after an equals sign."""
    found = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found |= described(f"{module.__name__}.{name}", getattr(module, name))
    for name, hook in vars(hookspecs).items():
        if name.startswith("anyquant_"):
            found[f"hook {name}"] = _signature(hook)
    return found | commands_of(app)


def commands_of(app):
    found = {}
    for name, command in typer.main.get_command(app).commands.items():
        arguments, flags = [], []
        for each in command.params:
            default = "" if each.required else f"={_shown(each.default)}"
            first, *others = *each.opts, *each.secondary_opts
            # Another spelling of a required option is not required itself.
            spellings = [first + default, *(other + (default or f"={first}") for other in others)]
            (arguments if each.param_type_name == "argument" else flags).extend(spellings)
        found[f"command {name}"] = f"({', '.join([*arguments, '*', *flags])})"
    return found


def described(name, value, package="anyquant"):
    if not inspect.isclass(value):
        function = getattr(value, "py_func", None) or inspect.unwrap(value)
        return {name: _signature(function) if inspect.isfunction(function) else ""}
    ours = [base for base in value.__mro__ if base.__module__.startswith(package)]
    if issubclass(value, enum.Enum):
        members = value.__members__.items()
        return {name: "", **{f"{name}.{key}": f" = {each.value!r}" for key, each in members}}
    protocol = getattr(value, "_is_protocol", False)
    built = not protocol and any({"__init__", "__new__"} & vars(base).keys() for base in ours)
    found = {name: _signature(value) if built else ""}
    if issubclass(value, Exception):
        bases = [base for base in value.__mro__[1:] if base not in Exception.__mro__]
        found |= {f"{name} is {base.__name__}": "" for base in bases}
    for key in {key for base in ours for key in _members(base)}:
        if key == "__call__" or not key.startswith("_"):
            member = inspect.getattr_static(value, key, None)
            function = getattr(member, "__func__", member)
            bound = not isinstance(member, staticmethod)
            text = _signature(function, bound) if inspect.isfunction(function) else ""
            required = protocol or key in getattr(value, "__abstractmethods__", ())
            found[f"{name}.{key}"] = text + ABSTRACT * required
    return found


@cache
def _members(cls):
    """With the fields that only its methods assign."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
    assigned = [
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    ]
    return {*vars(cls), *inspect.get_annotations(cls), *assigned}


def _signature(function, bound=False):
    class Text(str):
        __repr__ = str.__str__

    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.empty if each.default is each.empty else Text(_shown(each.default)),
        )
        for each in list(inspect.signature(function).parameters.values())[bound:]
    ]
    return str(inspect.Signature(parameters))


def _shown(default):
    """The same in every process, and without the comma and space that part parameters."""
    text = f"<{default.__name__}>" if inspect.isroutine(default) else repr(default)
    return re.sub(" at 0x[0-9a-f]+", "", text).replace(", ", ",")


def breaks(old, new):
    """Why code that was written against ``old`` might fail with ``new``."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name, text in new.items():
        was, owner = old.get(name, ""), name.rpartition(".")[0]
        if text.endswith(ABSTRACT) and owner in old and not was.endswith(ABSTRACT):
            found.append(f"{name} must now be implemented by every subclass")
        was, text = was.removesuffix(ABSTRACT), text.removesuffix(ABSTRACT)
        if name not in old or was == text:
            continue
        # A class that had no constructor of its own took no arguments.
        if was[:1] in ("(", "") and text[:1] == "(" and (was or owner in MODULES):
            found += [f"{name}: {problem}" for problem in _changes(was or "()", text)]
        else:
            found.append(
                f"{name} was {was.strip() or 'a field'}, and is {text.strip() or 'a field'}"
            )
    return found


def _changes(old, new):
    before, after = _parameters(old), _parameters(new)
    for name, (position, by_name, default) in before.items():
        if name not in after:
            yield f"{name} is gone"
            continue
        new_position, still_by_name, new_default = after[name]
        if position not in (None, new_position):
            yield f"{name} has moved"
        if by_name and not still_by_name:
            yield f"{name} can no longer be given by name"
        if default is not None and new_default is None:
            yield f"{name} is now required"
        elif default not in (None, new_default):
            yield f"the default of {name} was {default}, and is {new_default}"
    for name, (_, _, default) in after.items():
        if name not in before and default is None and not name.startswith("*"):
            yield f"{name} is new, and required"


def _parameters(text):
    """Each one's position, whether it can be named, and its default."""
    items = [item for item in text[1:-1].split(", ") if item]
    found, positional, by_name = {}, True, "/" not in items
    for item in items:
        name, equals, default = item.partition("=")
        positional, by_name = positional and not name.startswith("**"), by_name or name == "/"
        if name not in ("*", "/"):
            key = re.match(r"\*+|.*", name)[0] + "args" * name.startswith("*")
            found[key] = (len(found) if positional else None, by_name, default if equals else None)
        positional = positional and not name.startswith("*")
    return found


def read(path=SNAPSHOT):
    lines = path.read_text(encoding="utf-8").splitlines()
    pattern = re.compile(rf"(.*?)(\(.*| = .*|{ABSTRACT}|)")
    return dict(pattern.fullmatch(line).groups() for line in lines)


def record(new, path=SNAPSHOT):
    if path.exists() and (problems := breaks(read(path), new)):
        sys.exit("\n".join([*problems, f"Undo these breaks, or delete {path} to accept them."]))
    path.write_text("".join(f"{name}{new[name]}\n" for name in sorted(new)), encoding="utf-8")


if __name__ == "__main__":
    record(surface())
