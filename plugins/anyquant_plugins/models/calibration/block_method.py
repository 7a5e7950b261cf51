"""The interface of a method that tunes a whole block, and the data that it is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from anyquant.common.arrays import Array, namespace
from anyquant.errors import PluginError
from anyquant.methods.lookup import method_name
from anyquant.methods.results import checked_tensor
from anyquant.tensor import QuantizedTensor


@dataclass(frozen=True)
class BlockLayer:
    """One quantized layer of a block. Its arrays are float32.

    Attributes:
        weight: the weight before it was quantized, of shape (outputs, inputs).
        q: the quantized weight that the chain has found so far.
        bias: what is added to each output, or None if the layer has no place for that. Before a
            batch norm, it is the negative of that norm's mean.
        input_mean: the mean of the inputs that each weight multiplies, which broadcasts against
            the weight. It is None if no data reached the layer.
    """

    weight: Array
    q: QuantizedTensor
    bias: Array | None
    input_mean: Array | None


class BlockGradients(NamedTuple):
    """The gradient of each weight and bias that was passed to ``Block.run``, by layer."""

    weights: Mapping[str, Array]
    biases: Mapping[str, Array]


Backward = Callable[[Array], BlockGradients]


class BlockFunction(Protocol):
    def __call__(
        self, batch: int, weights: Mapping[str, Array], biases: Mapping[str, Array], rough: bool
    ) -> tuple[Array, Backward]: ...


@dataclass(frozen=True)
class Block:
    """A part of a model, such as a decoder layer, whose layers have been quantized.

    The layers outside every block, such as a head, come as a block without batches.

    Attributes:
        layers: the quantized layers by name, in the order they run.
        inputs: the block's first argument in each batch, with the earlier blocks quantized.
        outputs: the output of this block in the float model, for each batch.
        notices: a list to append to, to tell the user of a fallback.
    """

    layers: Mapping[str, BlockLayer]
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    notices: list[str]
    function: BlockFunction

    def run(
        self,
        batch: int,
        weights: Mapping[str, Array],
        biases: Mapping[str, Array] | None = None,
        *,
        rough: bool = False,
    ) -> tuple[Array, Backward]:
        """Run the block on one batch, with other values for some of its weights and biases.

        Args:
            batch: an index into ``inputs`` and ``outputs``.
            weights: a float32 matrix for any of the layers. The others use their ``q``.
            biases: a float32 vector for any of the layers that have a ``bias``.
            rough: whether products may be computed in bfloat16, where that is faster.

        Returns:
            The float32 output, and a function to call at most once. Given a loss's gradient at the
            output, it returns the gradients of the ``weights`` and ``biases`` that were passed.
        """
        for name in weights:
            _check_known(name, self, "Block.run was given a weight")
        for name in biases or ():
            if _check_known(name, self, "Block.run was given a bias").bias is None:
                raise PluginError(f"Block.run was given a bias for {name}, which has none")
        return self.function(batch, weights, biases or {}, rough)


class BlockMethod:
    """A method that improves a block's quantized layers together. Its constructor takes options."""

    def tune(self, block: Block) -> Mapping[str, BlockLayer]:
        """Return the layers that have changed, each with a new ``q`` or a new ``bias``."""
        raise NotImplementedError


def checked_tuning(method: BlockMethod, block: Block) -> dict[str, BlockLayer]:
    """Run the method, and return the layers that it changed. Raise if one of them is invalid."""
    subject, changed = f"the method {method_name(method)}", {}
    if not isinstance(result := method.tune(block), Mapping):
        raise PluginError(f"{subject} returned {result!r:.80}, not its layers by name")
    for name, new in result.items():
        old = _check_known(name, block, f"{subject} returned a result")
        if not isinstance(new, BlockLayer):
            raise PluginError(f"{subject} returned {new!r:.80} for {name}, not a BlockLayer")
        q = checked_tensor(new.q, old.q.scheme, old.q.shape, subject)
        shapes = [None if x is None else tuple(x.shape) for x in (old.bias, new.bias)]
        if shapes[0] != shapes[1]:
            raise PluginError(f"{subject} gave {name} a bias of shape {shapes[1]}, not {shapes[0]}")
        for values in (q.dequantize("float32"), new.bias):
            if values is not None and not namespace(values).all(namespace(values).isfinite(values)):
                raise PluginError(f"{subject} gave {name} a NaN or an infinity")
        changed[name] = replace(old, q=q, bias=new.bias)
    return changed


def _check_known(name: str, block: Block, event: str) -> BlockLayer:
    if name not in block.layers:
        raise PluginError(f"{event} for {name!r}, which is not one of the block's layers")
    return block.layers[name]
