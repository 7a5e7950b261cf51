"""The ``sort_channels`` rewrite: let channels of like size share a group's scale."""

import anyquant as aq
from anyquant import extend as ax


class SortChannels(ax.Rewrite):
    def rewrite(self, streams: ax.Streams) -> None:
        for stream in streams.rotatable:
            if stream.block < stream.width:
                continue  # All attention heads would have to share one order.
            like = stream.reading(stream.consumers[0])
            xp, device = ax.namespace(like), ax.device_of(like)
            identity = xp.eye(stream.width, dtype=xp.float32, device=device)
            stream.rotate(identity)  # This moves the norms' gains into the weights to be measured.
            sizes = sum(shares(stream.reading(name)) for name in stream.consumers)
            stream.rotate(xp.take(identity, xp.argsort(sizes), axis=0))


def shares(weight: ax.Array) -> ax.Array:
    """Return each channel's share of a weight's energy, so that all layers count alike."""
    xp = ax.namespace(weight)
    energy = xp.sum(weight * weight, axis=1)
    return energy / ax.clamp(xp.sum(energy), low=1e-30)


@aq.hookimpl
def anyquant_rewrites(register: ax.Register) -> None:
    register("sort_channels", lambda: SortChannels)
