"""Records a float model as an ONNX graph that shows where it was quantized."""

import inspect
import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import anyquant as aq
from anyquant.errors import is_out_of_memory
from anyquant_backends.torch.internals import pytree
from anyquant_plugins.models.frameworks.adapter import Quantization, Tied, Trace
from anyquant_plugins.models.frameworks.torch.structure import Call, tensors_in
from anyquant_plugins.models.policy.layers import Site

_OPSET = 21
_DOMAIN = "anyquant"
_IMAGE_RANK = 4


def record_graph(model: nn.Module, quantization: Quantization, example: Any, path: Path) -> Trace:
    """Write the graph of ``model``, a plain copy of the quantized one, which this modifies."""
    for module in model.modules():
        if getattr(getattr(module, "config", None), "use_cache", False):
            module.config.use_cache = False  # type: ignore[union-attr]
    flat = _FlatCall(model, example).to("cpu", torch.float32).eval()
    with failing_as(aq.OptionError, "the model cannot run on the example"), torch.no_grad():
        outputs = _named_tensors(flat.result(*flat.feed.values()), "output")
    if not outputs:
        raise aq.CheckpointError("the model returns no tensor, so its graph would have no output")
    outputs = {f"{name}_output" if name in flat.feed else name: x for name, x in outputs.items()}
    for name, _ in quantization.activations:
        model.get_submodule(name).register_forward_pre_hook(partial(_mark, name), with_kwargs=True)
    with failing_as(aq.CheckpointError, "Torch cannot record the model as a graph"), _quietly():
        program = torch.onnx.export(
            flat,
            tuple(flat.feed.values()),
            input_names=list(flat.feed),
            output_names=list(outputs),
            dynamic_shapes=(tuple(map(_free_axes, flat.feed.values())),),
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        weights = _optimize_around_weights(program, model, quantization)
    sites = _replace_marks(program.model)
    _name_axes(program.model.graph)
    program.save(path, external_data=True)
    feed, expected = ({n: x.numpy() for n, x in own.items()} for own in (flat.feed, outputs))
    return Trace(feed, expected, weights, sites)


class _FlatCall(nn.Module):
    """Calls a model as the example does, but takes only tensors and returns only tensors."""

    def __init__(self, model: nn.Module, example: Any) -> None:
        super().__init__()
        self.model, call = model, Call.of(example)
        if not tensors_in(call):
            raise aq.DTypeError(
                "an example is a tensor, or a tuple or a mapping of the model's arguments, and "
                f"this {type(example).__name__} holds no Torch tensor"
            )
        self._leaves, self._structure = pytree.tree_flatten(call)
        parameters = inspect.signature(model.forward).parameters.values()
        names = [p.name for p in parameters if p.kind < p.VAR_POSITIONAL]
        names += [f"input_{at}" for at in range(len(names), len(call.arguments))]
        given = _named_tensors(dict(zip(names, call.arguments, strict=False)) | call.keywords, "")
        if len(given) != len(tensors_in(call)):
            raise aq.DTypeError("the example may nest its tensors only in tuples, lists and dicts")
        # The copies matter, because Torch records one input for a tensor that is passed twice.
        self.feed = {
            name: x.detach().to("cpu", torch.float32 if x.is_floating_point() else None, copy=True)
            for name, x in given.items()
        }
        if empty := [name for name, x in self.feed.items() if not x.numel()]:
            raise aq.OptionError(f"the example's {empty[0]} is empty")

    def result(self, *tensors: Tensor) -> Any:
        given = iter(tensors)  # They are cloned in case the model writes to its input.
        leaves = [next(given).clone() if isinstance(x, Tensor) else x for x in self._leaves]
        return pytree.tree_unflatten(leaves, self._structure).on(self.model)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(_named_tensors(self.result(*tensors), "output").values())


def _named_tensors(value: Any, name: str, nested: bool = False) -> dict[str, Tensor]:
    """Return the tensors in nested containers, named by their keys and positions."""
    if isinstance(value, Tensor):
        return {name: value}
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        parts = {f"{name}_{key}" if nested else str(key): part for key, part in value.items()}
    elif isinstance(value, tuple | list):
        parts = {f"{name}_{at}": part for at, part in enumerate(value)}
    else:
        return {}
    return {n: x for key, part in parts.items() for n, x in _named_tensors(part, key, True).items()}


def _free_axes(x: Tensor) -> dict[int, Any]:
    """Let every axis vary unless the model fixes it. An image keeps all but its batch size."""
    axes = 1 if x.is_floating_point() and x.ndim >= _IMAGE_RANK else x.ndim
    return dict.fromkeys(range(axes), torch.export.Dim.AUTO)


def _mark(
    name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Pass a layer's input through a node of our own, which no optimization removes."""
    call = Call(args, kwargs)
    x = call.first
    marked = torch.onnx.ops.symbolic(
        f"{_DOMAIN}::Input", (x,), {"layer": f".{name}"}, dtype=x.dtype, shape=x.shape, version=1
    )
    return call.with_first(marked)


def _optimize_around_weights(
    program: Any, model: nn.Module, quantization: Quantization
) -> dict[str, Tied]:
    """Simplify the graph, and return the layers of each initializer that is a decoded weight."""
    graph, weights = program.model.graph, {}
    layers = {id(model.get_submodule(tied[0]).weight): tied for tied in quantization.weights}
    for name, parameter in model.named_parameters(prefix="model", remove_duplicate=False):
        value = graph.initializers.get(name)
        if value is not None and value.uses() and id(parameter) in layers:
            weights[value] = layers[id(parameter)]
    # The optimizer folds nothing into an initializer that is also an input.
    graph.inputs.extend(weights)
    program.optimize()
    for value in weights:
        graph.inputs.remove(value)
    for value in sorted(graph.initializers.values(), key=lambda value: len(value.name)):
        if (own := value.name.removeprefix("model.")) not in graph.initializers:
            value.name = own
    return {value.name: tied for value, tied in weights.items() if value.uses()}


def _replace_marks(model: Any) -> dict[str, Site]:
    """Turn our nodes into Identity nodes, and return the site of each one's output."""
    sites = {}
    for node in model.graph.all_nodes():
        if node.domain == _DOMAIN:
            layer = node.attributes.pop("layer").value.removeprefix(".")
            node.domain, node.op_type = "", "Identity"
            sites[node.outputs[0].name] = layer, "input"
        node.metadata_props.clear()  # These hold stack traces, with the paths of this machine.
    for graph in (model.graph, *model.graph.subgraphs()):
        graph.opset_imports.pop(_DOMAIN, None)
    model.graph.metadata_props.clear()
    return sites


def _name_axes(graph: Any) -> None:
    """Replace Torch's symbols for the free axes of the inputs by readable names."""
    names: dict[str, str] = {}
    for value in graph.inputs:
        for axis, size in enumerate(value.shape):
            if not isinstance(size, int) and size.value not in names:
                wanted = "sequence" if axis else "batch"
                numbered = (f"{wanted}_{n}" if n > 1 else wanted for n in count(1))
                names[size.value] = next(name for name in numbered if name not in names.values())
    for value in (*graph.inputs, *(out for node in graph.all_nodes() for out in node.outputs)):
        if value.shape is not None:
            sizes = (s if isinstance(s, int) else names.get(s.value, s.value) for s in value.shape)
            value.shape = type(value.shape)(sizes)


@contextmanager
def failing_as(kind: type[aq.AnyquantError], problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A model's own code may raise anything.
        if is_out_of_memory(error):
            raise
        cause = error.__cause__ or error  # The exporter wraps it in a page of advice.
        summary = str(cause).strip().partition("\n")[0]
        raise kind(f"{problem}: {type(cause).__name__}: {summary}") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the exporter's remarks on its own workings, which the user cannot act on."""
    loggers = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "onnx_ir"))}
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger, level in loggers.items():
            logger.setLevel(level)
