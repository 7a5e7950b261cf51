"""A Flax NNX transformer quantized by anyquant and by qwix: its loss, and its speed under jit.

python benchmarks/flax_model.py [--width 512] [--depth 4] [--runs 20]

The weights are random, with norm gains that differ widely. The loss is the logits' relative squared
error on a batch that calibration does not see. Both libraries keep the embedding and the head.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import anyquant as aq
from jax_jit import median_seconds, qwix
from timing import processor

WORDS = 1024
# name: (anyquant's scheme and activations, qwix's rule)
CASES = {
    "int8 weights": ("int8-row", None, {"weight_qtype": "int8"}),
    "int4 weights": ("int4-g32", None, {"weight_qtype": "int4", "tile_size": 32}),
    "int8 weights and inputs": (
        "int8-row",
        "int8-row",
        {"weight_qtype": "int8", "act_qtype": "int8"},
    ),
}


class Block(nnx.Module):
    def __init__(self, width, rngs):
        def gains(key, shape, dtype):
            return jnp.exp(0.7 * jax.random.normal(key, shape, dtype)) / 2

        self.norm1, self.norm2 = (nnx.RMSNorm(width, scale_init=gains, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(width // 32, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, width, depth, rngs):
        self.embed = nnx.Embed(WORDS, width, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.blocks = nnx.Sequential(*(Block(width, rngs) for _ in range(depth)))
        self.norm, self.head = nnx.RMSNorm(width, rngs=rngs), nnx.Linear(width, WORDS, rngs=rngs)

    def __call__(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def compiled(model):
    """The state is an argument, as XLA would decode constant weights once, ahead of time."""
    graph, state = nnx.split(model)
    function = jax.jit(lambda state, tokens: nnx.merge(graph, state)(tokens))
    return lambda tokens: function(state, tokens)


def variants(model, batches):
    yield "float32", "", model
    for name, (scheme, activations, rule) in CASES.items():
        for label, data in (("anyquant", None), ("anyquant, calibrated", batches)):
            options = {"activations": activations, "calibration": data, "ignore": "head"}
            yield name, label, aq.quantize_model(nnx.clone(model), scheme, **options)
        if qwix:
            paths = r"blocks/.*/(query|key|value|out|up|down)"
            provider = qwix.PtqProvider([qwix.QuantizationRule(module_path=paths, **rule)])
            yield name, "qwix", qwix.quantize_model(nnx.clone(model), provider, batches[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"width": 512, "depth": 4, "runs": 20}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    model = Transformer(options.width, options.depth, nnx.Rngs(0))
    tokens, *batches = map(jnp.asarray, np.random.default_rng(0).integers(0, WORDS, (9, 4, 128)))
    expected = model(tokens)
    print(f"{processor()}, JAX {jax.__version__} on {jax.default_backend()}\n")
    print("| scheme | library | loss | MB | 1 token, ms | 512 tokens, ms |")
    print("|---" * 6 + "|")
    for name, label, own in variants(model, batches):
        function = compiled(own)
        loss = jnp.sum((function(tokens) - expected) ** 2) / jnp.sum(expected**2)
        leaves = jax.tree.leaves(nnx.state(own))
        size = sum(x.size / 2 if x.dtype == jnp.int4 else x.nbytes for x in leaves)
        short, long = (
            1e3 * median_seconds([function], x, options.runs, time.perf_counter)[0]
            for x in (tokens[:1, :1], tokens)
        )
        print(f"| {name} | {label} | {loss:.2e} | {size / 1e6:.2f} | {short:.2f} | {long:.2f} |")


if __name__ == "__main__":
    main()
