"""The registry, which loads the plugins and holds their entries by kind and name."""

import os
import pkgutil
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import pluggy

from anyquant.common.arrays import NAMESPACES
from anyquant.common.options import check_choice, suggestion
from anyquant.errors import AnyquantError, AnyquantWarning, OptionError, PluginError
from anyquant.registry import hookspecs

_DISABLE = "ANYQUANT_DISABLE_PLUGINS"


@dataclass
class Entry:
    kind: str
    name: str
    plugin: str
    factory: str | Callable[[], Any]
    aliases: tuple[str, ...]
    library: str | None

    @cached_property
    def value(self) -> Any:
        try:
            if isinstance(self.factory, str):
                return pkgutil.resolve_name(self.factory)
            return self.factory()
        except (Exception, SystemExit) as error:
            raise PluginError(
                f"{self.name!r} from plugin {self.plugin!r} cannot be loaded: "
                f"{type(error).__name__}: {error}"
            ) from error


class Registry:
    def __init__(self) -> None:
        self.broken: dict[str, str] = {}
        self.disabled: list[str] = []
        self._own_packages: set[str] = set()
        # These become warnings only after loading, because a warning can be set to raise.
        self.notices: list[str] = []
        self.busy = False
        # This caches lookups that depend on the entries. It is cleared whenever they change.
        self.memo: dict[Any, Any] = {}
        self.kinds: dict[str, hookspecs.Kind] = {}
        self._names: dict[str, dict[str, Entry]] = {}
        self._manager = pluggy.PluginManager("anyquant")
        self._declare("core", hookspecs)

    def declare_kinds(self, plugin: object, name: str) -> None:
        if declare := getattr(plugin, "anyquant_kinds", None):
            declare(declare=partial(self._declare, name))

    def _declare(self, plugin: str, specs: object) -> None:
        kinds = {
            name.removeprefix("anyquant_"): getattr(specs, name).kind._replace(plugin=plugin)
            for name in vars(specs)
            if name.startswith("anyquant_") and hasattr(getattr(specs, name), "kind")
        }
        if not kinds:
            raise TypeError(f"{specs!r} has no anyquant_THINGS function marked with @entry_kind")
        for name, kind in kinds.items():
            for other, known in self.kinds.items():
                if known.plugin != plugin and (name == other or kind.singular == known.singular):
                    raise ValueError(f"the kind {other!r} belongs to plugin {known.plugin!r}")
        self.kinds |= kinds
        self._names |= {name: {} for name in kinds.keys() - self._names.keys()}

    def unknown_hooks(self, plugin: object) -> dict[str, bool]:
        """Return the plugin's hooks whose kinds are not declared, and whether each is optional."""
        known = {f"anyquant_{kind}" for kind in ("kinds", *self.kinds)}
        return {
            name: options["optionalhook"]
            for name in dir(plugin)
            if (options := self._manager.parse_hookimpl_opts(plugin, name))
            and (options["specname"] or name) not in known
        }

    def add(self, plugin: object, name: str) -> None:
        """Register all of a plugin's entries, or none."""
        if self._manager.has_plugin(name):
            raise PluginError(f"a plugin named {name!r} is already registered")
        # Kinds that were declared beforehand outlast a failure, since other plugins may use them.
        is_declared = any(kind.plugin == name for kind in self.kinds.values())
        try:
            self.declare_kinds(plugin, name)
            for unknown, is_optional in self.unknown_hooks(plugin).items():
                if not is_optional:
                    remedy = suggestion(unknown, (f"anyquant_{kind}" for kind in self.kinds))
                    raise TypeError(f"no plugin declares the hook {unknown!r}; {remedy}")
            self._manager.register(plugin, name)
            if not (callers := self._manager.get_hookcallers(plugin)):
                raise TypeError("it implements no hook; mark each with @anyquant.hookimpl")
            for caller in callers:
                kind = caller.name.removeprefix("anyquant_")
                for hook in caller.get_hookimpls():
                    if hook.plugin is plugin and kind in self.kinds:
                        hook.function(register=partial(self._register, kind, name))
        except (Exception, SystemExit) as error:
            self.remove(name, with_kinds=not is_declared)
            raise PluginError(f"{type(error).__name__}: {error}") from error
        self._forget_lookups()

    def put(self, entry: Entry) -> None:
        """Add one entry. It replaces an entry of the same name from the same plugin."""
        names = self._names[entry.kind]
        if (earlier := names.get(entry.name)) and earlier.plugin != entry.plugin:
            raise PluginError(f"{entry.name!r} belongs to plugin {earlier.plugin!r}; rename yours")
        names.pop(entry.name, None)  # The replacement must count as the latest entry.
        names[entry.name] = entry
        self._forget_lookups()

    def remove(self, name: str, with_kinds: bool = False) -> None:
        if self._manager.has_plugin(name):
            self._manager.unregister(name=name)
        if with_kinds:
            self.kinds = {key: kind for key, kind in self.kinds.items() if kind.plugin != name}
        self._names = {
            kind: {key: entry for key, entry in self._names[kind].items() if entry.plugin != name}
            for kind in self.kinds
        }
        self._forget_lookups()

    def _forget_lookups(self) -> None:
        self.memo.clear()
        NAMESPACES.clear()

    def _register(
        self,
        kind: str,
        plugin: str,
        name: str,
        factory: str | Callable[[], Any],
        *,
        aliases: Sequence[str] = (),
        library: str | None = None,
    ) -> None:
        if not isinstance(factory, str) and not callable(factory):
            raise TypeError(f"register({name!r}, ...) needs a function that returns the object")
        entry = Entry(kind, name.lower(), plugin, factory, tuple(aliases), library)
        for key in (name, *aliases):
            if (first := self._names[kind].setdefault(key.lower(), entry)) is not entry:
                raise ValueError(
                    f"{key!r} in {kind} is claimed by both {first.plugin!r} and {plugin!r}"
                )

    def entries(self, kind: str) -> list[Entry]:
        return [entry for key, entry in self._names[kind].items() if key == entry.name]

    def names(self, *kinds: str) -> list[str]:
        """Return every name and alias of these kinds."""
        return [name for kind in kinds for name in self._names.get(kind, ())]

    def find(self, kind: str, name: object) -> Entry | None:
        return (
            self._names.get(kind, {}).get(name.strip().lower()) if isinstance(name, str) else None
        )

    def canonical(self, kind: str, name: str) -> str:
        """Return the registered name for a known name or alias."""
        return self._names[kind][name.strip().lower()].name

    def plugin_of(self, kind: str, name: str) -> str:
        """Return the name of the plugin that registered a known name or alias."""
        return self._names[kind][self.canonical(kind, name)].plugin

    def is_bundled(self, thing: object) -> bool:
        """Return whether a function, a class or an object's class came with anyquant."""
        module = getattr(getattr(thing, "__self__", thing), "__module__", None) or ""
        return module.partition(".")[0] in self._own_packages

    def ask(self, kind: str, *arguments: Any) -> Any:
        """Call this kind's functions, latest first, and return the first non-None result."""
        answers = (entry.value(*arguments) for entry in reversed(self.entries(kind)))
        return next((answer for answer in answers if answer is not None), None)

    def needed(self, kind: str, name: str, plugin: object) -> Entry:
        """Return an entry that a file names, or raise an error that names its plugin."""
        if (entry := self.find(kind, name)) is None:
            raise PluginError(
                f"{self.kinds[kind].singular} {name!r} needs the plugin {plugin!r}, "
                "which is not installed or not loaded"
            )
        return entry

    def get(self, kind: str, name: object, error: type[AnyquantError] = OptionError) -> Any:
        entry = self.find(kind, name)
        if entry is None:
            remedy = suggestion(name, self.names(kind))
            raise error(f"unknown {self.kinds[kind].singular} {name!r}; {remedy}")
        return entry.value


_lock = threading.RLock()
_registry: Registry | None = None
_loading: Registry | None = None
_waiting: list[Any] = []  # The entry points that are not loaded yet.


def registry() -> Registry:
    """Return the registry of this process. The first call loads the installed plugins."""
    global _registry, _loading
    if _registry is not None:
        return _registry
    with _lock:
        if _loading is None:  # A plugin may call this again while it is being imported.
            _loading = Registry()
            _waiting.extend(_enabled_entry_points(_loading))
        if _load_waiting(_loading):
            _registry = _loading
        return _loading


def _enabled_entry_points(target: Registry) -> list[Any]:
    from importlib.metadata import entry_points

    def bundled_first(point: Any) -> tuple[bool, bool, str]:
        return getattr(point.dist, "name", "") != "anyquant", point.name != "core", point.name

    points = sorted(entry_points(group="anyquant"), key=bundled_first)
    bundled = [point for point in points if not bundled_first(point)[0]]
    target._own_packages = {point.module.partition(".")[0] for point in bundled}
    known = {point.name.lower() for point in points} - {"core"}
    asked = {name.strip().lower() for name in os.environ.get(_DISABLE, "").split(",")} - {""}
    for name in sorted(asked - known):
        problem = f"is no installed plugin; {suggestion(name, known)}"
        problem = "cannot be disabled" if name == "core" else problem
        target.notices.append(f"{name!r} in {_DISABLE} {problem}")
    target.disabled = [point.name for point in points if point.name.lower() in asked & known]
    return [point for point in points if point.name not in target.disabled]


def _load_waiting(target: Registry) -> bool:
    """Load the entry points that can be loaded now, and return whether none are left."""
    if target.busy:
        return False
    target.busy = True
    try:
        # Pluggy's own loader would stop at the first failure and hide duplicate names.
        ready = [point for point in _waiting if not _half_imported(point.module)]
        postponed = []
        for point in ready:
            with _noting_failure(target, point):
                target.declare_kinds(plugin := point.load(), point.name)
                if target.unknown_hooks(plugin):  # A later plugin may declare their kinds.
                    postponed.append((point, plugin))
                else:
                    target.add(plugin, point.name)
        for point, plugin in postponed:
            with _noting_failure(target, point):
                # A plugin that is still being imported may yet declare the missing kind.
                if len(ready) < len(_waiting):
                    ready.remove(point)
                else:
                    target.add(plugin, point.name)
        _waiting[:] = [point for point in _waiting if point not in ready]
    finally:
        target.busy = False
    while target.notices:
        warnings.warn(target.notices.pop(0), AnyquantWarning, stacklevel=3)
    return not _waiting


@contextmanager
def _noting_failure(target: Registry, point: Any) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        label = "" if isinstance(error, PluginError) else f"{type(error).__name__}: "
        name = f"{point.name} ({point.value})"
        target.broken[name] = f"{label}{error}"
        target.notices.append(f"plugin {name} is not loaded: {label}{error}")


def _half_imported(module: str) -> bool:
    """Return whether a plugin's module is still being imported, and may lack its hooks."""
    names = accumulate(module.split("."), "{}.{}".format)
    specs = (getattr(sys.modules.get(name), "__spec__", None) for name in names)
    return any(getattr(spec, "_initializing", False) for spec in specs)


def entries(kind: str) -> dict[str, Any]:
    """Load the entries of a kind, such as ``"formats"``. Return them by name, latest last."""
    check_choice("kind", kind, registry().kinds)
    return {entry.name: entry.value for entry in registry().entries(kind)}


def put_at_run_time(entry: Entry) -> None:
    with _lock:
        registry().put(entry)


@contextmanager
def use_plugin(plugin: object, name: str) -> Iterator[None]:
    """Register the hooks of a module or object as the plugin ``name``, for a ``with`` block.

    All threads see its entries until the block ends. A broken plugin raises ``PluginError``.
    """
    with _lock:
        registry().add(plugin, name)
    try:
        yield
    finally:
        with _lock:
            registry().remove(name, with_kinds=True)
