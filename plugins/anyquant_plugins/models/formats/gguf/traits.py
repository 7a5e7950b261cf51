"""Finds what a mixture needs to know of a model, in its config or in a GGUF file's metadata."""

from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.families import model_of
from anyquant_plugins.models.formats.gguf.header import read_values
from anyquant_plugins.models.formats.gguf.mixtures import Traits
from anyquant_plugins.models.formats.gguf.parts import headers_of
from anyquant_plugins.models.formats.gguf.reader import FORMAT


def traits_of(checkpoint: Checkpoint) -> Traits:
    if checkpoint.format != FORMAT:
        model = model_of(checkpoint)
        return Traits(
            model.architecture, model.layers, model.heads // model.key_heads, model.experts
        )
    path, header = next(iter(headers_of(checkpoint.source.path).items()))
    values = read_values(
        path, header, [k for k in header.entries if not k.startswith("tokenizer.")]
    )
    architecture = str(values.get("general.architecture"))

    def count(key: str, default: int = 0) -> int:
        """llama-quantize takes the first layer's number if each layer has its own."""
        value = values.get(f"{architecture}.{key}")
        value = value[0] if isinstance(value, list) and value else value
        return value if isinstance(value, int) else default

    heads = count("attention.head_count")
    key_heads = count("attention.head_count_kv", heads)
    per_key = key_heads and heads // key_heads
    return Traits(architecture, count("block_count"), per_key, count("expert_count"))
