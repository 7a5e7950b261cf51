"""Finds what a mixture needs to know of a model, in the metadata that its GGUF file has."""

from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.families import model_of
from anyquant_plugins.models.formats.gguf.header import read_values
from anyquant_plugins.models.formats.gguf.hyperparameters import settings_of
from anyquant_plugins.models.formats.gguf.mixtures import Traits
from anyquant_plugins.models.formats.gguf.parts import first_part
from anyquant_plugins.models.formats.gguf.reader import FORMAT


def traits_of(checkpoint: Checkpoint) -> Traits:
    if checkpoint.format == FORMAT:
        path, header = first_part(checkpoint.source.path)
        keys = [key for key in header.entries if not key.startswith("tokenizer.")]
        values = read_values(path, header, keys)
        architecture = str(values.get("general.architecture"))
    else:
        model = model_of(checkpoint)
        values, architecture = settings_of(model), model.architecture

    def count(key: str, default: int = 0) -> int:
        """llama-quantize takes the first layer's number if each layer has its own."""
        value = values.get(f"{architecture}.{key}")
        value = value[0] if isinstance(value, list) and value else value
        return value if isinstance(value, int) else default

    heads = count("attention.head_count")
    key_heads = count("attention.head_count_kv", heads)
    per_key = key_heads and heads // key_heads
    return Traits(architecture, count("block_count"), per_key, count("expert_count"))
