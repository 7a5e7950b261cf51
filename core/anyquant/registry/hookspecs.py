"""The hooks a plugin can implement. Each is handed a ``register(name, factory)`` callback.

A factory is a function without arguments, or a ``"module:attribute"`` string that names the
object. Neither is touched until the entry is first used.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import pluggy

hookimpl = pluggy.HookimplMarker("anyquant")
"""Marks a function in a plugin's module as one of its hooks."""
hookspec = pluggy.HookspecMarker("anyquant")


class Register(Protocol):
    """What a hook calls for each entry. ``factory`` is not touched until the entry is used."""

    def __call__(
        self,
        name: str,
        factory: str | Callable[[], Any],
        *,
        aliases: Sequence[str] = (),
        library: str | None = None,
    ) -> None: ...


@hookspec
def anyquant_backends(register: Register) -> None:
    """Register a ``Backend``; ``library=`` is the module whose arrays it owns."""


@hookspec
def anyquant_kernels(register: Register) -> None:
    """Register ``Kernels`` for the arrays of ``library=``. Later plugins are asked first."""


@hookspec
def anyquant_formats(register: Register) -> None:
    """Register a ``Format``. Its name then works with every suffix of a scheme name."""


@hookspec
def anyquant_schemes(register: Register) -> None:
    """Register a preset ``Scheme``."""


@hookspec
def anyquant_methods(register: Register) -> None:
    """Register ``method(blocks, **options)``, which returns ``Params`` or a ``QuantizedTensor``.

    Under the name ``"PRESET:METHOD"`` it replaces that method for that preset.
    """


@hookspec
def anyquant_layer_methods(register: Register) -> None:
    """Register a ``LayerMethod`` class: a method that needs a model and calibration data."""


@hookspec
def anyquant_observers(register: Register) -> None:
    """Register a ``Calibrator`` class. Its name then works as a method too."""


@hookspec
def anyquant_sources(register: Register) -> None:
    """Register ``fetch(name, revision, outline) -> Path``, or None for a name not its own.

    It is asked about a source that is not a local path, and returns a local copy of it.
    """


@hookspec
def anyquant_readers(register: Register) -> None:
    """Register a function ``reader(source) -> Checkpoint``, or None for files not its own."""


@hookspec
def anyquant_corpus_readers(register: Register) -> None:
    """Register ``reader(name, path) -> Corpus``, or None for a file not its own."""


@hookspec
def anyquant_conventions(register: Register) -> None:
    """Register ``Conventions``, which say what a model library's names mean."""


@hookspec
def anyquant_loaders(register: Register) -> None:
    """Register ``loader(checkpoint, device) -> LanguageModel``, or None for another's model."""


@hookspec
def anyquant_exporters(register: Register) -> None:
    """Register an ``Exporter``."""
