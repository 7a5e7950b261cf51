"""The hooks that a plugin can implement. Each receives a ``register(name, factory)`` callback."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import pluggy

hookimpl = pluggy.HookimplMarker("anyquant")
"""Marks a function in a plugin's module as one of its hooks."""

Declare = Callable[[object], None]
"""The callback of ``anyquant_kinds``. It takes a module or class of ``entry_kind`` functions."""
Hook = TypeVar("Hook", bound=Callable[..., None])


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


class Kind(NamedTuple):
    """What the entries of one hook are, as in ``entry_kind``, and which plugin declared it."""

    holds: str
    fits: Callable[[Any], bool]
    singular: str
    argument: str | None
    per_library: bool
    plugin: str = "core"


def entry_kind(
    holds: str,
    fits: Callable[[Any], bool] = callable,
    *,
    singular: str | None = None,
    argument: str | None = None,
    per_library: bool = False,
) -> Callable[[Hook], Hook]:
    """Mark ``anyquant_THINGS(register)`` as the specification of a hook that registers things.

    Args:
        holds: what an entry is, for messages, such as ``"a function"``.
        fits: the check of a value that is given to ``aq.register``.
        singular: the kind's name in ``aq.register``. The default is THINGS without its last letter.
        argument: an argument that searches several kinds, whose entries may not share a name.
        per_library: whether each entry needs ``library=``.
    """

    def mark(hook: Hook) -> Hook:
        name = singular or hook.__name__.partition("_")[2][:-1]
        vars(hook)["kind"] = Kind(holds, fits, name, argument, per_library)
        return hook

    return mark


# Classes are named by text, so that declaring a kind imports nothing.
def instance_of(base: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, pkgutil.resolve_name(base))


def subclass_of(base: str) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, type) and issubclass(value, pkgutil.resolve_name(base))


def _follows(check: str) -> Callable[[Any], bool]:
    path = f"anyquant.formats.lookup:{check}"
    return lambda value: not isinstance(value, type) and pkgutil.resolve_name(path)(value)


def anyquant_kinds(declare: Declare) -> None:
    """Declare further kinds of entry, whose hooks any plugin can then implement.

    The plugin that declares a kind reads what was registered with ``entries``.
    """


@entry_kind("a Backend object", instance_of("anyquant.extend:Backend"), per_library=True)
def anyquant_backends(register: Register) -> None:
    """Register a ``Backend``; ``library=`` is the module whose arrays it owns."""


@entry_kind(
    "a Kernels object", instance_of("anyquant.extend:Kernels"), singular="kernels", per_library=True
)
def anyquant_kernels(register: Register) -> None:
    """Register ``Kernels`` for the arrays of ``library=``. Later plugins are tried first."""


@entry_kind("a Format object", _follows("is_format"), argument="scheme")
def anyquant_formats(register: Register) -> None:
    """Register a ``Format``. Its name then works with every suffix of a scheme name."""


@entry_kind("a Codec object", _follows("is_codec"), argument="scheme")
def anyquant_codecs(register: Register) -> None:
    """Register a ``Codec``. Its name then works in a scheme name as a format's does."""


@entry_kind("a class or a function that takes a size")
def anyquant_transforms(register: Register) -> None:
    """Register a class or a function that makes a ``Transform`` from its size.

    The name is letters only. With the name ``"h"``, a scheme name can end in ``-h64``, or in
    ``-hrow`` for a size of None.
    """


@entry_kind("an aq.Scheme", instance_of("anyquant:Scheme"), argument="scheme")
def anyquant_schemes(register: Register) -> None:
    """Register a preset ``Scheme``."""


@entry_kind(
    "a function", lambda value: callable(value) and not isinstance(value, type), argument="method"
)
def anyquant_methods(register: Register) -> None:
    """Register ``method(blocks, **options)``, which returns ``Params`` or a ``QuantizedTensor``.

    Under the name ``"PRESET:METHOD"`` it replaces that method for that preset, and under
    ``"FORMAT-*:METHOD"`` for every symmetric scheme of that format.
    """


@entry_kind("a Calibrator class", subclass_of("anyquant.extend:Calibrator"), argument="method")
def anyquant_observers(register: Register) -> None:
    """Register a ``Calibrator`` class. Its name then works as a method too."""


@entry_kind("a function")
def anyquant_tensor_files(register: Register) -> None:
    """Register ``read(path)``, which gives ``aq.load`` each name and tensor, or returns None."""
