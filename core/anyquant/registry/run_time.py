"""Registers a single entry at run time, without a plugin package."""

import re
from collections.abc import Callable
from typing import Any

from anyquant.common.options import check_choice
from anyquant.dispatch.backend import Backend
from anyquant.dispatch.kernels import Kernels
from anyquant.errors import OptionError, PluginError
from anyquant.formats.lookup import is_codec, is_format
from anyquant.observers.calibrator import Calibrator
from anyquant.registry.entries import Entry, put_at_run_time, registry
from anyquant.scheme import Scheme
from anyquant_plugins.models.calibration.layer_method import LayerMethod
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter
from anyquant_plugins.models.checkpoint.sources.runtime import Runtime
from anyquant_plugins.models.policy.conventions import Conventions

# Run-time entries are listed under this plugin name, and files that use them record it.
RUN_TIME = "aq.register"


def _is_subclass_of(base: type) -> Callable[[object], bool]:
    return lambda value: isinstance(value, type) and issubclass(value, base)


# Each kind has a description of its values, for messages, and a function that checks one.
_VALUES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "format": ("a Format object", lambda value: is_format(value) and not isinstance(value, type)),
    "codec": ("a Codec object", lambda value: is_codec(value) and not isinstance(value, type)),
    "transform": ("a class or a function that takes a size", callable),
    "scheme": ("an aq.Scheme", lambda value: isinstance(value, Scheme)),
    "method": ("a function", lambda value: callable(value) and not isinstance(value, type)),
    "observer": ("a Calibrator class", _is_subclass_of(Calibrator)),
    "layer_method": ("a LayerMethod class", _is_subclass_of(LayerMethod)),
    "backend": ("a Backend object", lambda value: isinstance(value, Backend)),
    "kernels": ("a Kernels object", lambda value: isinstance(value, Kernels)),
    "source": ("a function", callable),
    "reader": ("a function", callable),
    "corpus_reader": ("a function", callable),
    "conventions": ("a Conventions object", lambda value: isinstance(value, Conventions)),
    "loader": ("a function", callable),
    "runtime": ("a Runtime object", lambda value: isinstance(value, Runtime)),
    "exporter": ("an Exporter object", lambda value: isinstance(value, Exporter)),
}
# One argument searches all kinds of each group, so a name in one would shadow it in the others.
_RIVALS = (("format", "codec", "scheme"), ("method", "observer", "layer_method"))
_BLOCK_SUFFIXES = ("g", "ch")


def register(kind: str, name: str, value: Any, *, library: str | None = None) -> None:
    """Register ``value`` under a name for the rest of this process, as a plugin's hook would.

    Registering the same name again replaces the value.

    Args:
        kind: ``"format"``, ``"codec"``, ``"transform"``, ``"scheme"``, ``"method"``,
            ``"layer_method"``, ``"observer"``, ``"backend"``, ``"kernels"``, ``"source"``,
            ``"reader"``, ``"corpus_reader"``, ``"conventions"``, ``"loader"``, ``"runtime"`` or
            ``"exporter"``.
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
    check_choice("kind", kind, _VALUES)
    wanted, fits = _VALUES[kind]
    if not fits(value):
        raise OptionError(f"register({kind!r}, ...) takes {wanted}, not {value!r}")
    _check_name(kind, name)
    if kind in ("backend", "kernels"):
        if not isinstance(library, str) or not library.isidentifier():
            raise OptionError(f"{name!r} needs library=, a top-level package, not {library!r}")
    elif library is not None:
        raise OptionError(f"library= is for a backend or kernels, not for the {kind} {name!r}")
    plural = f"{kind.removesuffix('s')}s"
    put_at_run_time(Entry(plural, name.lower(), RUN_TIME, lambda: value, (), library))


def _check_name(kind: str, name: object) -> None:
    # In a scheme's name, a dash starts a suffix.
    signs = {"format": "_.", "codec": "_.", "method": "_.:*-"}.get(kind, "_.-")
    if not isinstance(name, str) or not re.fullmatch(f"[A-Za-z0-9{signs}]+", name):
        raise OptionError(f"a {kind}'s name has letters, digits and {signs!r}, unlike {name!r}")
    if kind == "transform" and (not name.isalpha() or name.lower() in _BLOCK_SUFFIXES):
        raise OptionError(f"a transform's name is letters other than g and ch, unlike {name!r}")
    head = name.partition("-")[0] if kind == "scheme" else name
    for other in (each for group in _RIVALS if kind in group for each in group if each != kind):
        rival = registry().find(f"{other}s", head)
        if rival is not None and rival.plugin != RUN_TIME:
            raise PluginError(f"{head!r} belongs to plugin {rival.plugin!r}; rename yours")
