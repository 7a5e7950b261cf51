"""The hooks that a plugin can implement. Each receives a ``register(name, factory)`` callback."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import pluggy

hookimpl = pluggy.HookimplMarker("anyquant")
"""Marks a function in a plugin's module as one of its hooks."""
hookspec = pluggy.HookspecMarker("anyquant")


class Register(Protocol):
    """The callback that a hook calls once for each entry that it adds."""

    def __call__(
        self,
        name: str,
        factory: str | Callable[[], Any],
        *,
        aliases: Sequence[str] = (),
        library: str | None = None,
    ) -> None:
        """Add an entry.

        Args:
            name: the name that users select it by, in any letter case.
            factory: a function without arguments that returns the object, or a
                ``"module:attribute"`` string that names it. It is resolved on first use.
            aliases: other names for the entry.
            library: for a backend or kernels, the package that defines their array type.
        """


@hookspec
def anyquant_backends(register: Register) -> None:
    """Register a ``Backend``; ``library=`` is the module whose arrays it owns."""


@hookspec
def anyquant_kernels(register: Register) -> None:
    """Register ``Kernels`` for the arrays of ``library=``. Later plugins are tried first."""


@hookspec
def anyquant_formats(register: Register) -> None:
    """Register a ``Format``. Its name then works with every suffix of a scheme name."""


@hookspec
def anyquant_codecs(register: Register) -> None:
    """Register a ``Codec``. Its name then works in a scheme name as a format's does."""


@hookspec
def anyquant_transforms(register: Register) -> None:
    """Register a class or a function that makes a ``Transform`` from its size.

    The name is letters only. With the name ``"h"``, a scheme name can end in ``-h64``, or in
    ``-hrow`` for a size of None.
    """


@hookspec
def anyquant_schemes(register: Register) -> None:
    """Register a preset ``Scheme``."""


@hookspec
def anyquant_methods(register: Register) -> None:
    """Register ``method(blocks, **options)``, which returns ``Params`` or a ``QuantizedTensor``.

    Under the name ``"PRESET:METHOD"`` it replaces that method for that preset, and under
    ``"FORMAT-*:METHOD"`` for every symmetric scheme of that format.
    """


@hookspec
def anyquant_layer_methods(register: Register) -> None:
    """Register a ``LayerMethod`` class: a method that needs a model and calibration data."""


@hookspec
def anyquant_observers(register: Register) -> None:
    """Register a ``Calibrator`` class. Its name then works as a method too."""


@hookspec
def anyquant_sources(register: Register) -> None:
    """Register ``fetch(name, revision, outline)``, which downloads a source that is not local.

    It returns the path of a local copy, or None for a name that it does not recognize. In a dry
    run, ``outline`` is an empty folder that it may fill with weight files that hold only headers.
    """


@hookspec
def anyquant_readers(register: Register) -> None:
    """Register ``reader(source)``, which returns a ``Checkpoint``, or None for other formats."""


@hookspec
def anyquant_corpus_readers(register: Register) -> None:
    """Register ``reader(name, path)``, which returns a ``Corpus``, or None for other formats."""


@hookspec
def anyquant_conventions(register: Register) -> None:
    """Register ``Conventions``, which describe how a model library names its layers."""


@hookspec
def anyquant_loaders(register: Register) -> None:
    """Register ``loader(checkpoint, device)``, which returns a ``LanguageModel``.

    It returns None for a checkpoint that it does not recognize.
    """


@hookspec
def anyquant_runtimes(register: Register) -> None:
    """Register a ``Runtime``, which knows how one library or engine loads checkpoints."""


@hookspec
def anyquant_exporters(register: Register) -> None:
    """Register an ``Exporter``."""
