"""The interface of a method that changes a model's weights, but not its function."""

from dataclasses import dataclass, field
from functools import cached_property

from anyquant.common.arrays import Array, namespace
from anyquant.errors import PluginError
from anyquant.methods.lookup import method_name
from anyquant_plugins.models.calibration import bases
from anyquant_plugins.models.calibration.chain import Chain
from anyquant_plugins.models.calibration.routes import RouteFinder
from anyquant_plugins.models.calibration.wiring import Edit, Wiring


@dataclass
class Rewriting:
    """The edits that rewrites have asked for, and the nodes whose outputs those move."""

    wiring: Wiring
    edits: dict[str, list[Edit]] = field(default_factory=dict)
    moved: set[str] = field(default_factory=set)
    count: int = 0

    def add(self, route: bases.Route, edits: dict[str, list[Edit]]) -> None:
        for name, own in edits.items():
            self.edits.setdefault(name, []).extend(own)
        self.moved.update(route.producers, route.norms)
        self.count += 1

    @property
    def untied(self) -> list[str]:
        """The embedding and the head that can no longer share a weight, in that order."""
        return [
            name for name, node in self.wiring.nodes.items() if node.tied and name in self.edits
        ]


class Stream:
    """Channels that some modules write and some layers read, whose basis can be changed.

    Attributes:
        producers: the names of the layers, embeddings or norms that write it.
        norms: the names of the norms that it passes on the way, as a residual stream does.
        consumers: the names of the layers that read it.
        width: the number of channels.
        block: the size of a rotation: the width, or the size of an attention head.
        unties: whether a change gives the model's head a weight apart from its embedding's.
    """

    def __init__(self, route: bases.Route, rewriting: Rewriting, rotates: bool) -> None:
        self._route, self._rewriting, self._rotates = route, rewriting, rotates
        self.producers, self.consumers, self.width, self.block, self.norms, _ = route
        self.unties = any(rewriting.wiring.nodes[name].tied for name in self.consumers)

    def writing(self, producer: str) -> Array:
        """Return a producer's weight as it now is, with a row for each channel.

        That of a norm is its gain, in one column.
        """
        return bases.output_rows(self._weight(producer))

    def reading(self, consumer: str) -> Array:
        """Return a consumer's weight as it now is, with a row for each channel.

        It includes the gain of one of the ``norms`` only once the stream has been rotated.
        """
        return bases.input_rows(self._weight(consumer), self._route)

    def scale(self, factors: Array) -> None:
        """Divide each channel by its positive factor, which the consumers then undo."""
        if self._rotates:
            raise PluginError("only a stream of Streams.scalable can be scaled")
        xp = namespace(factors)
        if factors.shape != (self.width,) or not xp.all(xp.isfinite(factors) & (factors > 0)):
            raise PluginError(f"Stream.scale needs {self.width} positive and finite factors")
        factors = xp.astype(factors, xp.float32)
        self._rewriting.add(self._route, bases.scaling(self._route, factors))

    def rotate(self, matrix: Array) -> None:
        """Multiply each run of channels by an orthogonal matrix, whose size divides ``block``.

        The gains of the ``norms`` move into the consumers. If a norm subtracts the channels' mean,
        a reflection that restores that mean follows the matrix.
        """
        if not self._rotates:
            raise PluginError("only a stream of Streams.rotatable can be rotated")
        size, state = matrix.shape[0] if matrix.ndim else 0, self._rewriting
        if not size or matrix.shape != (size, size) or self.block % size:
            raise PluginError(
                f"Stream.rotate needs a square matrix whose size divides {self.block}, "
                f"not one of shape {tuple(matrix.shape)}"
            )
        matrix = namespace(matrix).astype(matrix, namespace(matrix).float32)
        state.add(self._route, bases.rotation(self._route, matrix, state.wiring, state.edits))

    def _weight(self, name: str) -> Array:
        return self._rewriting.wiring.edited(name, self._rewriting.edits).weight


class Streams:
    """A model's streams. Each list is found by a few runs of the model, when it is first read.

    Attributes:
        notices: a list to append to, to tell the user of a fallback.
    """

    def __init__(self, rewriting: Rewriting, finder: RouteFinder, notices: list[str]) -> None:
        self._rewriting, self._finder, self.notices = rewriting, finder, notices

    @cached_property
    def rotatable(self) -> list[Stream]:
        """The residual streams, and then the values of each attention layer."""
        return [Stream(route, self._rewriting, True) for route in self._finder.rotatable()]

    @cached_property
    def scalable(self) -> list[Stream]:
        """The outputs of layers and norms that pass only through ReLU, pooling or a gate."""
        return [Stream(route, self._rewriting, False) for route in self._finder.scalable()]


class Rewrite:
    """A method that prepares a model's weights for rounding. Its constructor takes options."""

    def rewrite(self, streams: Streams) -> None:
        """Call ``scale`` or ``rotate`` on any of the streams. The weights are changed later."""
        raise NotImplementedError


def checked_rewriting(chain: Chain, wiring: Wiring, notices: list[str]) -> Rewriting:
    """Run the rewrites, and raise if their edits would change the model's outputs."""
    rewriting, finder = Rewriting(wiring), RouteFinder(wiring)
    streams = Streams(rewriting, finder, notices)
    for step in chain.before:
        name, before = method_name(step.method), rewriting.count
        step.made().rewrite(streams)
        if rewriting.count == before:
            if not chain.is_default:
                notices.append(f"The method {name} found no stream to change in this model.")
        elif change := finder.changed_output(rewriting.edits, rewriting.moved):
            raise PluginError(
                f"the method {name} would change {change}; a rotation must be orthogonal, and "
                "factors must keep the weights within their dtype's range"
            )
    if any(wiring.nodes[name].kind == "embedding" for name in rewriting.edits):
        notices.append(
            "The hidden states are now in another basis, so the source's adapters and input "
            "embeddings no longer fit."
        )
    if untied := rewriting.untied:
        head = wiring.nodes[untied[-1]]
        size = head.inputs * head.outputs
        notices.append(
            f"Rewriting unties {' from '.join(untied[::-1])}, which adds {size:,} weights: "
            f"{2 * size / 1e6:.3g} MB in 16 bits, or less if the head is quantized."
        )
    return rewriting
