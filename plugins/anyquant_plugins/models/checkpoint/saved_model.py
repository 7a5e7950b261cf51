"""Saving a quantized model's state to one file, and loading it into a newly built model."""

import os
from collections.abc import Mapping
from typing import Any, TypeVar

from anyquant.common.arrays import Array
from anyquant.errors import CheckpointError, naming
from anyquant.storage.saving import save
from anyquant.tensor import QuantizedTensor
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.frameworks.adapter import Phase, adapter_for

Model = TypeVar("Model")


def save_model(model: Any, path: str | os.PathLike[str]) -> None:
    """Write a quantized model's state to one safetensors file, which ``load_model`` reads.

    Tied weights are stored once.

    Args:
        model: a model from ``quantize_model``, ``convert_model`` or ``load_model``.
        path: the file to write. An existing file is replaced once the new one is complete.

    Raises:
        DTypeError: ``model`` is not a model.
        CalibrationError: the model is not quantized.
        FileAccessError: the file cannot be written.

    Examples:
        >>> import anyquant as aq
        >>> import torch
        >>> model = aq.quantize_model(torch.nn.Linear(64, 32), "int4-g32")
        >>> aq.save_model(model, "model.safetensors")
        >>> restored = aq.load_model(torch.nn.Linear(64, 32), "model.safetensors")
    """
    save(path, adapter_for(model, "save", Phase.QUANTIZED).state())


def load_model(model: Model, source: str | os.PathLike[str] | Mapping[str, Array]) -> Model:
    """Load a quantized model's state into a newly built float model, in place.

    Args:
        model: a float model with the same architecture as the saved one. If it was built on the
            meta device or by ``nnx.eval_shape``, its float weights never take any memory.
        source: a file from ``save_model``, a quantized model's ``state_dict()``, or an output of
            ``quantize_checkpoint`` whose tensors have the model's own names.

    Returns:
        The same model, now quantized.

    Raises:
        DTypeError: ``model`` is not a model.
        CalibrationError: the model is already quantized or prepared for training.
        SourceNotFoundError: the file does not exist.
        FileFormatError: the file is damaged.
        CheckpointError: the state has no quantized layer, or does not fit the model. The model is
            then left unchanged.

    Examples:
        >>> import anyquant as aq
        >>> import torch
        >>> model = aq.quantize_model(torch.nn.Linear(64, 32), "int4-g32")
        >>> aq.save_model(model, "model.safetensors")
        >>> restored = aq.load_model(torch.nn.Linear(64, 32), "model.safetensors")
        >>> x = torch.randn(4, 64)
        >>> torch.equal(restored(x), model(x))
        True
    """
    adapter = adapter_for(model, "load into", Phase.FLOAT, loaded=False)
    state = source if isinstance(source, Mapping) else _weights_of(source)
    with naming("the state" if isinstance(source, Mapping) else os.fspath(source)):
        if any(isinstance(value, QuantizedTensor) for value in state.values()):
            adapter.load_checkpoint(state)
        else:
            adapter.load_state(state)
    return model


def _weights_of(path: str | os.PathLike[str]) -> dict[str, Any]:
    checkpoint = open_checkpoint(path, download=False)
    if checkpoint.activations or checkpoint.kv_cache:
        raise CheckpointError(f"{os.fspath(path)} quantizes activations; use aq.load_pretrained")
    return {name: checkpoint.read(name) for name in checkpoint.tensors}
