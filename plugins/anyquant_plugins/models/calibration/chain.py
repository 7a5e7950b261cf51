"""A chain of methods: rewrites of the model, a method for each layer, and then block methods."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from anyquant.common.options import keywords
from anyquant.errors import OptionError
from anyquant.methods.lookup import method_name, method_options
from anyquant.registry.entries import registry

Methods = Any
"""A method's name, class or object, a list of them, or names that are joined by commas."""

_PLACES = {"rewrites": 0, "layer_methods": 1, "block_methods": 2}
_MEMBERS = {"rewrite": 0, "solve": 1, "tune": 2}


class Step(NamedTuple):
    """A method or an observer as the user named it, with the options that it takes."""

    method: Any
    options: dict[str, Any]

    @property
    def source(self) -> Any:
        """The method's class or object, or None if it chooses scales without a model."""
        entries = (registry().find(kind, self.method) for kind in _PLACES)
        if entry := next(filter(None, entries), None):
            return entry.value
        return self.method if any(hasattr(self.method, member) for member in _MEMBERS) else None

    @property
    def place(self) -> int:
        return next((at for member, at in _MEMBERS.items() if hasattr(self.source, member)), 1)

    @property
    def accepted(self) -> Collection[str]:
        if (source := self.source) is None:
            return method_options(self.method)
        return (keywords(source) or ()) if isinstance(source, type) else ()

    def made(self) -> Any:
        source = self.source
        return source(**self.options) if isinstance(source, type) else source


class Chain(NamedTuple):
    """The steps before and after the method of each layer. A rewrite may tune blocks too."""

    before: tuple[Step, ...] = ()
    after: tuple[Step, ...] = ()
    is_default: bool = False  # The user did not ask for it, so need not hear that it did nothing.

    @property
    def steps(self) -> tuple[Step, ...]:
        return *self.before, *self.after

    @property
    def tuners(self) -> list[Step]:
        return [step for step in self.steps if hasattr(step.source, "tune")]

    def name_with(self, method: object) -> str:
        """Return the whole chain as the command takes it."""
        before, after = ([step.method for step in steps] for steps in (self.before, self.after))
        return ",".join(map(method_name, (*before, method, *after)))


def parse_methods(
    methods: Methods, options: Mapping[str, Any], observer: Step | None
) -> tuple[Chain, Step]:
    """Return the chain and the layers' own method, and give each option to whoever takes it.

    An option that nobody else takes is left to the layers' method, which may still be None.
    """
    if isinstance(methods, str):
        methods = [name.strip() for name in methods.split(",")]
    elif not isinstance(methods, Sequence):
        methods = [] if methods is None else [methods]
    elif not methods:
        raise OptionError("the list of methods is empty")
    steps = [Step(method, {}) for method in methods]
    places, names = [step.place for step in steps], [method_name(method) for method in methods]
    if places != sorted(places) or places.count(1) > 1:
        for step in (step for step in steps if step.source is None):
            method_options(step.method)  # A mistyped name is the likelier cause.
        raise OptionError(
            "a chain has rewrites, then at most one method for layers, and then block methods, as "
            f"in rotate,compensated,tuned; {','.join(names)} does not"
        )
    main = steps[places.index(1)] if 1 in places else Step(None, {})
    named = dict(zip(map(str.lower, names), steps, strict=True))
    for key, value in options.items():
        owner, _, option = key.rpartition(".")
        if owner == "observer" and observer is not None:
            takers = [observer]
        elif owner:
            takers = [step for name, step in named.items() if name == owner.lower()]
            if not takers or not (takers[0] is main or option in takers[0].accepted):
                raise OptionError(f"no method of this run takes the option {key}")
        else:
            takers = _takers(key, steps, observer) or [main]
        for step in takers:
            step.options[option] = value
    before, after = (tuple(step for step in steps if step.place == at) for at in (0, 2))
    for step in (*before, *after):
        step.made()  # A bad option is refused before any work.
    return Chain(before, after), main


def _takers(option: str, steps: list[Step], observer: Step | None) -> list[Step]:
    takers = [step for step in steps if option in step.accepted]
    if len(names := {method_name(step.method) for step in takers}) > 1:
        first, second, *_ = sorted(names)
        raise OptionError(
            f"both {first} and {second} take {option}; write {first}.{option} or {second}.{option}"
        )
    if not takers and observer is not None:
        accepted = keywords(registry().get("observers", observer.method))
        return [observer] if accepted and option in accepted else []
    return takers
