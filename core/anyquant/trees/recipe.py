"""Recipes, which give each layer of a model its scheme, and the patterns that they match."""

import fnmatch
import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from anyquant.common.options import suggestion
from anyquant.common.text_files import read_text, user_path
from anyquant.errors import AnyquantWarning, FileFormatError, OptionError, SchemeError, naming
from anyquant.scheme import Scheme
from anyquant.scheme_names import get_scheme

_KEYS = ("scheme", "rules")
_KEEP = "keep"


class Recipe:
    """A scheme for a model's linear layers, and rules for the layers that differ.

    Args:
        scheme: the scheme of the layers that no rule matches.
        rules: a mapping from patterns to schemes, where None leaves a layer unquantized. A pattern
            is a glob that matches consecutive dotted parts of a name, or ``re:REGEX``. The first
            rule that matches a layer applies. Rules can also select embeddings and output heads.

    Raises:
        SchemeError: a scheme is unknown.
        OptionError: ``rules`` is not a mapping, or a pattern is not valid.

    Examples:
        >>> import anyquant as aq
        >>> recipe = aq.Recipe("int4-g64", {"down_proj": "int8-row", "layers.0": None})
        >>> layers = ["layers.0.up_proj", "layers.1.up_proj", "layers.1.down_proj"]
        >>> {name: str(scheme) for name, scheme in recipe.assign(layers).items()}
        {'layers.1.up_proj': 'int4-g64', 'layers.1.down_proj': 'int8-row'}
    """

    def __init__(
        self, scheme: str | Scheme, rules: Mapping[str, str | Scheme | None] | None = None
    ) -> None:
        if rules is not None and not isinstance(rules, Mapping):
            raise OptionError(f"rules map patterns to schemes, such as {{'mlp': None}}: {rules!r}")
        self.scheme = get_scheme(scheme)
        self.rules: dict[str, Scheme | None] = {}
        for pattern, chosen in (rules or {}).items():
            if not isinstance(pattern, str) or not pattern:
                raise OptionError(f"a rule's pattern is a glob such as 'mlp.*', not {pattern!r}")
            with naming(f"the rule {pattern!r}"):
                matches(pattern, "")
                self.rules[pattern] = None if chosen is None else get_scheme(chosen)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Recipe":
        """Read a recipe from a TOML file.

        The file has a line ``scheme = "NAME"``, and may have a ``[rules]`` table whose lines are
        ``"PATTERN" = "NAME"`` or ``"PATTERN" = "keep"``.
        """
        import tomllib

        text = read_text(user_path(path))
        with naming(os.fspath(path)):
            try:
                document = tomllib.loads(text)
            except tomllib.TOMLDecodeError as error:
                place = re.search(r"line (\d+)", str(error))
                line = text.split("\n")[int(place[1]) - 1] if place else text[-40:]
                raise FileFormatError(
                    f'it is not TOML: {error}, in {line!a}; a line reads "PATTERN" = "SCHEME"'
                ) from None
            except (ValueError, RecursionError):
                raise FileFormatError(
                    "it has a number that is too long, or is nested too deeply"
                ) from None
            fields = _fields(document)
            rules = {key: _choice(key, value) for key, value in fields.get("rules", {}).items()}
            return cls(fields["scheme"], rules)

    def to_toml(self) -> str:
        """Return the text of a file that ``load`` reads. Every scheme must have a name."""
        lines = [f"scheme = {_quoted(self.scheme)}", *["", "[rules]"] * bool(self.rules)]
        for pattern, scheme in self.rules.items():
            key = json.dumps(pattern, ensure_ascii=False).replace("\x7f", "\\u007f")
            lines.append(f"{key} = {_quoted(scheme)}")
        return "\n".join([*lines, ""])

    def assign(
        self, default_names: Iterable[str], optional_names: Iterable[str] = ()
    ) -> dict[str, Scheme]:
        """Return the scheme of each layer that is to be quantized.

        The layers in ``default_names`` are quantized unless a rule keeps them. Those in
        ``optional_names`` are quantized only if a rule gives them a scheme. A rule that matches no
        layer raises an ``OptionError``.
        """
        chosen: dict[str, Scheme | None] = dict.fromkeys(default_names, self.scheme)
        chosen.update({name: None for name in optional_names if name not in chosen})
        settled: set[str] = set()
        index = DottedNames(chosen)
        for pattern, scheme in self.rules.items():
            hits = set(index.matching(pattern))
            if not hits:
                example = f", whose names are like {next(iter(chosen))!r}" if chosen else ""
                raise OptionError(f"the rule {pattern!r} matches no layer{example}")
            if hits <= settled:
                problem = f"the rule {pattern!r} has no effect: earlier rules match all its layers"
                warnings.warn(problem, AnyquantWarning, stacklevel=2)
            chosen.update(dict.fromkeys(hits - settled, scheme))
            settled |= hits
        return {name: scheme for name, scheme in chosen.items() if scheme is not None}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Recipe):
            return NotImplemented
        return (self.scheme, [*self.rules.items()]) == (other.scheme, [*other.rules.items()])

    def __repr__(self) -> str:
        rules = {pattern: scheme and scheme.name for pattern, scheme in self.rules.items()}
        return f"Recipe({self.scheme.name!r}{f', {rules}' if rules else ''})"


def _quoted(scheme: Scheme | None) -> str:
    if scheme is not None and get_scheme(scheme.name) != scheme:
        raise SchemeError(f"the name {scheme} stands for another scheme, so no file can hold it")
    return json.dumps(_KEEP if scheme is None else scheme.name)


def as_recipe(given: str | os.PathLike[str] | Scheme | Recipe) -> Recipe:
    """Return a ``Recipe``, given one, a scheme, or the path of a ``.toml`` file."""
    if isinstance(given, Recipe):
        return given
    if isinstance(given, os.PathLike) or (isinstance(given, str) and given[-5:].lower() == ".toml"):
        return Recipe.load(given)
    return Recipe(given)


def matches(pattern: str, name: str) -> bool:
    """Return whether a glob matches consecutive parts of a dotted name, or a regex its start."""
    if not pattern.startswith("re:"):
        return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
    try:
        return any(re.match(pattern[3:], text) for text in (name, name.removesuffix(".weight")))
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise OptionError(f"{pattern!r} is not a valid regular expression: {error}") from None


class DottedNames:
    """Indexes names by their dotted parts, so that a pattern is tried only on likely names."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        self._by_part: dict[str, list[str]] = {}
        for name in self.names:
            for part in set(name.split(".")):
                self._by_part.setdefault(part, []).append(name)

    def pattern_for(self, name: str) -> str:
        """Return a pattern that matches this name and no other."""
        is_plain = re.fullmatch(r"[\w./-]+", name) and self.matching(name) == [name]
        return name if is_plain else f"re:{re.escape(name)}$"

    def matching(self, pattern: str) -> list[str]:
        """Return the names that match the pattern, in their original order."""
        parts = [] if pattern.startswith("re:") or "[" in pattern else pattern.split(".")
        holders = [self._by_part.get(part, []) for part in parts if not {"*", "?"} & set(part)]
        candidates = min(holders, key=len, default=self.names)
        return [name for name in candidates if matches(pattern, name)]


def _fields(document: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in document.items():
        if key.lower() not in _KEYS:
            raise FileFormatError(f"a recipe has no key {key!r}; {suggestion(key, _KEYS)}")
        if key.lower() in fields:
            raise FileFormatError(f"the key {key!r} is given twice")
        fields[key.lower()] = value
    if not isinstance(fields.get("scheme"), str):
        raise FileFormatError('a recipe starts with its scheme, such as scheme = "int4-g64"')
    if not isinstance(fields.get("rules", {}), dict):
        raise FileFormatError('the rules are one table, [rules], of "PATTERN" = "SCHEME"')
    return fields


def _choice(pattern: str, value: object) -> str | None:
    if isinstance(value, dict):  # TOML regroups dotted keys, which would reorder the rules.
        raise FileFormatError(f'put the pattern that starts with {pattern}. in quotes: "a.b" = ...')
    if not isinstance(value, str):
        raise FileFormatError(f'the rule {pattern!r} needs a scheme or "{_KEEP}", in quotes')
    return None if value.strip().lower() == _KEEP else value
