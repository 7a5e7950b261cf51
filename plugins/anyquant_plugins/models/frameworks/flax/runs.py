"""Runs a copy of a Flax module, with a function in place of some of its submodules' calls.

The copy is in evaluation mode and has variables of its own, so the model's state never changes.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from anyquant.common.arrays import Array, is_traced
from anyquant.errors import CalibrationError
from anyquant_plugins.models.frameworks.calls import Call, EndOfPass
from anyquant_plugins.models.frameworks.flax.kinds import kind_of, modules_of

Values = Mapping[tuple[str, str], Array]
"""Other values for some parameters, by the module's name and the parameter's."""
Tap = Callable[[str, Callable[..., Any], Call], Any]
"""Takes a module's name, its own function and a call, and returns the output."""
Trace = list[tuple[str, Call, Any]]
"""The name, the call and the output of each module that ran, in the order in which they started."""


def call_of(batch: Any) -> Call:
    """Return a batch as a call, with JAX arrays in place of NumPy's."""

    def in_jax(tree: Any) -> Any:
        return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, tree)

    arguments, keywords = Call.of(batch)
    # JAX would sort the keywords, and the first one is the input.
    return Call(in_jax(arguments), {key: in_jax(x) for key, x in keywords.items()})


def floats_in(tree: Any) -> list[Array]:
    arrays = [x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array)]
    return [x for x in arrays if jnp.issubdtype(x.dtype, jnp.floating)]


def logits_of(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def prediction(output: Any) -> Array:
    """Return the logits of a module's output, or else its first array of floats."""
    if not (arrays := floats_in([logits_of(output), output])):
        raise CalibrationError("the model returns no JAX array of floats")
    return arrays[0]


def is_lookup(layer: Any, x: Array) -> bool:
    """Tell an embedding's own call from ``attend``, which is a linear layer's."""
    return kind_of(layer) == "embedding" and jnp.issubdtype(x.dtype, jnp.integer)


def send(receive: Callable[..., Any], *arrays: Any) -> None:
    """Pass on the arrays' values, which under ``remat`` or ``vmap`` are only known later."""
    if any(map(is_traced, arrays)):
        jax.debug.callback(receive, *arrays)
    else:
        receive(*arrays)


@cache
def _tapped_class(base: Any) -> type:
    def tapped(method: Any) -> Any:
        def run(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
            return module.anyquant_tap(partial(method, module), Call(arguments, keywords))

        return run

    keys = ("__call__", "attend") if issubclass(base, nnx.Embed) else ("__call__",)
    return type(base.__name__, (base,), {key: tapped(getattr(base, key)) for key in keys})


class Part:
    """A model or one of its blocks. Its ``modules`` have the names that the whole model gives."""

    def __init__(self, root: Any, model: Mapping[str, Any]) -> None:
        names = {id(module): name for name, module in model.items()}
        self._root = root
        self._paths = {names[id(module)]: path for path, module in modules_of(root).items()}
        self.modules = {name: model[name] for name in self._paths}

    def run(
        self,
        call: Call,
        names: Collection[str] = (),
        tap: Tap | None = None,
        values: Values | None = None,
        widens: bool = False,
    ) -> Any:
        """Return the output, or None if ``tap`` ends the pass. ``widens`` computes in float32."""
        graph, state = nnx.split(self._root)
        if widens:
            state, call = jax.tree.map(_widened, (state, call))
        root = nnx.merge(graph, state, copy=True)
        root.eval()
        modules, output = modules_of(root), None
        for module in modules.values() if widens else ():
            if vars(module).get("dtype") in (jnp.bfloat16, jnp.float16):
                module.dtype = jnp.float32
        for (name, key), new in (values or {}).items():
            old = (variable := vars(modules[self._paths[name]])[key]).get_value()
            variable.set_value(jnp.asarray(new, old.dtype).reshape(old.shape))
        for name in names:
            if tap is not None and callable(module := modules[self._paths[name]]):
                module.anyquant_tap = partial(tap, name)
                object.__setattr__(module, "__class__", _tapped_class(module.__class__))
        with suppress(EndOfPass):
            output = call.on(root)
        jax.effects_barrier()  # type: ignore[no-untyped-call]
        return output

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return ``function(part, call, ...)`` under ``jit``, on the weights as they then are."""

        @partial(jax.jit, static_argnums=0)
        def traced(static: Any, state: Any, arrays: list[Array], *rest: Any) -> Any:
            graph, structure, others = static
            leaves = [other if x is None else x for x, other in zip(arrays, others, strict=True)]
            root = nnx.merge(graph, state, copy=True)
            own = modules_of(root)
            part = Part(root, {name: own[path] for name, path in self._paths.items()})
            return function(part, jax.tree.unflatten(structure, leaves), *rest)

        def run(call: Call, *rest: Any) -> Any:
            (graph, state), (leaves, structure) = nnx.split(self._root), jax.tree.flatten(call)
            arrays = [x if isinstance(x, jax.Array) else None for x in leaves]
            others = tuple(None if isinstance(x, jax.Array) else x for x in leaves)
            try:
                return traced((graph, structure, others), state, arrays, *rest)
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, ValueError) as error:
                raise CalibrationError(
                    f"this needs the model's gradients under jit, which fail: {error}"
                ) from error

        return run

    def trace(self, call: Call) -> Trace:
        calls: Trace = []

        def note(name: str, forward: Callable[..., Any], given: Call) -> Any:
            place = len(calls)
            calls.insert(place, (name, given, output := given.on(forward)))
            return output

        self.run(call, self.modules, note)
        return calls


def _widened(x: Any) -> Any:
    return x.astype(jnp.float32) if floats_in(x) and x.dtype.itemsize == 2 else x
