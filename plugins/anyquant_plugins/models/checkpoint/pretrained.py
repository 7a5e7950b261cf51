"""``load_pretrained``, which builds the model of a checkpoint with its layers packed."""

import os
from typing import Any

from anyquant.common.arrays import DType
from anyquant.errors import CheckpointError
from anyquant.tensor import value_dtype_name
from anyquant_plugins.models.checkpoint.sources.opening import as_model, open_checkpoint
from anyquant_plugins.models.checkpoint.sources.runtime import ask_runtimes


def load_pretrained(
    source: str | os.PathLike[str],
    *,
    model_class: type | None = None,
    dtype: str | DType | None = None,
    device: Any = None,
    revision: str | None = None,
) -> Any:
    """Load a model folder with its quantized layers packed. The float model is never in memory.

    A plugin builds the model. The bundled one returns a transformers model, and needs the ``llm``
    extra. If the checkpoint quantizes activations or the KV cache, the model rounds them too.

    Args:
        source: a folder in any format that anyquant writes or reads, a GGUF file, or a Hub id.
        model_class: the class to build. The default is the one that the folder's config names.
        dtype: the dtype to compute in. The default is the one that the model was saved in.
        device: the device to put the model on, the CPU by default.
        revision: the branch, tag or commit of a source that is not a local path.

    Returns:
        The model, in evaluation mode.

    Raises:
        SourceNotFoundError: the source does not exist.
        FileFormatError: the source is damaged, or is in a format that cannot be read.
        CheckpointError: no plugin knows the architecture, or the tensors do not fit it.
        BackendError: the model's library is not installed, or the device is not available.

    Examples:
        >>> import anyquant as aq
        >>> import torch, transformers
        >>> config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2)
        >>> transformers.GPT2LMHeadModel(config).save_pretrained("gpt2")
        >>> aq.quantize_checkpoint("gpt2", "gpt2-int4", "int4-g32").format
        'anyquant'
        >>> model = aq.load_pretrained("gpt2-int4")
        >>> model(torch.tensor([[1, 2, 3]])).logits.shape
        torch.Size([1, 3, 50257])
    """
    wanted = None if dtype is None else value_dtype_name(dtype)
    checkpoint = as_model(open_checkpoint(source, revision=revision))
    model = ask_runtimes(lambda runtime: runtime.load(checkpoint, model_class, wanted, device))
    if model is None:
        why = "it has no config.json" if checkpoint.config is None else "no plugin builds its model"
        raise CheckpointError(
            f"cannot load {checkpoint.source.name}: {why}; build the float model yourself, and "
            "pass it to aq.load_model"
        )
    return model
