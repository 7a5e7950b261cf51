"""The buffers that a model's library makes again while loading, and that outputs leave out."""

from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.policy.conventions import ask_conventions

LEFT_OUT = "left out, as the model's library rebuilds it"


def rebuilt_buffers(checkpoint: Checkpoint) -> set[str]:
    config = checkpoint.config
    # A single file, such as an ONNX graph, is not built from the config that lies beside it.
    if config is None or not checkpoint.source.path.is_dir():
        return set()
    return set(ask_conventions(lambda c: c.rebuilt_buffers(checkpoint.tensors, config)) or ())
