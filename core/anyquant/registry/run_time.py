"""Registers a single entry at run time, without a plugin package."""

import re
from typing import Any

from anyquant.common.options import check_choice
from anyquant.errors import OptionError, PluginError
from anyquant.registry.entries import Entry, put_at_run_time, registry
from anyquant.registry.hookspecs import Kind

# Run-time entries are listed under this plugin name, and files that use them record it.
RUN_TIME = "aq.register"
_BLOCK_SUFFIXES = ("g", "ch")


def register(kind: str, name: str, value: Any, *, library: str | None = None) -> None:
    """Register ``value`` under a name for the rest of this process, as a plugin's hook would.

    Registering the same name again replaces the value.

    Args:
        kind: the name of a hook in the singular and without ``anyquant_``, such as ``"format"``,
            ``"method"``, ``"observer"`` or ``"exporter"``.
        name: the name that users select it by, in any letter case.
        value: the object itself. For an observer, a layer method or a transform, it is the class.
        library: for a backend or kernels, the top-level package that defines their array type.

    Raises:
        OptionError: the kind or the name is invalid, ``value`` is not of that kind, or
            ``library`` is missing or does not apply.
        PluginError: an installed plugin already owns the name.

    Examples:
        >>> import anyquant as aq
        >>> aq.register("format", "trit", aq.Codebook((-1.0, 0.0, 1.0), "trit"))
        >>> aq.get_scheme("trit-g64")
        <Scheme trit-g64>
    """
    plurals = {spec.singular: plural for plural, spec in registry().kinds.items()}
    check_choice("kind", kind, plurals)
    spec = registry().kinds[plurals[kind]]
    if not spec.fits(value):
        raise OptionError(f"register({kind!r}, ...) takes {spec.holds}, not {value!r}")
    _check_name(kind, name)
    _check_rivals(spec, name.partition("-")[0] if kind == "scheme" else name)
    if spec.per_library:
        if not isinstance(library, str) or not library.isidentifier():
            raise OptionError(f"{name!r} needs library=, a top-level package, not {library!r}")
    elif library is not None:
        raise OptionError(f"library= is for a backend or kernels, not for the {kind} {name!r}")
    put_at_run_time(Entry(plurals[kind], name.lower(), RUN_TIME, lambda: value, (), library))


def _check_name(kind: str, name: object) -> None:
    # In a scheme's name, a dash starts a suffix.
    signs = {"format": "_.", "codec": "_.", "method": "_.:*-"}.get(kind, "_.-")
    if not isinstance(name, str) or not re.fullmatch(f"[A-Za-z0-9{signs}]+", name):
        raise OptionError(f"a {kind}'s name has letters, digits and {signs!r}, unlike {name!r}")
    if kind == "transform" and (not name.isalpha() or name.lower() in _BLOCK_SUFFIXES):
        raise OptionError(f"a transform's name is letters other than g and ch, unlike {name!r}")


def _check_rivals(spec: Kind, name: str) -> None:
    """Raise if the name would shadow a plugin's entry of another kind."""
    for plural, other in registry().kinds.items():
        is_rival = other is not spec and spec.argument and other.argument == spec.argument
        if is_rival and (rival := registry().find(plural, name)) and rival.plugin != RUN_TIME:
            raise PluginError(f"{name!r} belongs to plugin {rival.plugin!r}; rename yours")
