"""A small transformer in Flax NNX. Its weights come from NumPy, which compiles nothing."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

WIDTH, HEADS, WORDS = 32, 2, 48


def filled(build, dtype=jnp.float32, seed=0):
    """Build a model with random weights, and with norms whose gains differ widely."""
    model, random = nnx.eval_shape(lambda: build(nnx.Rngs(0))), np.random.default_rng(seed)

    def values(path, x):
        name = jax.tree_util.keystr(path)
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.key(0)
        if not jnp.issubdtype(x.dtype, jnp.floating):
            return jax.device_put(np.zeros(x.shape, x.dtype))
        noise = random.standard_normal(x.shape)
        is_gain = "'scale'" in name or "'var'" in name
        return jax.device_put((np.exp(noise * 0.7) if is_gain else noise / 8).astype(dtype))

    nnx.update(model, jax.tree.map_with_path(values, nnx.state(model)))
    return model


def stacked(rngs):
    """Return two linear layers as one, whose arrays have a leading axis."""
    keys = jax.random.split(rngs.params())
    return nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))(keys)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1, self.norm2 = (nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.down = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.down(nnx.relu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs, depth=2, is_tied=False):
        self.embed = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(depth)])
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.head = None if is_tied else nnx.Linear(WIDTH, WORDS, rngs=rngs)

    def __call__(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return (self.head or self.embed.attend)(self.norm(x))


TOKENS = list(np.random.default_rng(0).integers(0, WORDS, (4, 16, 8), np.int32))


def error(actual, expected):
    actual, expected = (np.asarray(x, np.float32) for x in (actual, expected))
    return float(np.sum((actual - expected) ** 2) / np.sum(expected**2))
