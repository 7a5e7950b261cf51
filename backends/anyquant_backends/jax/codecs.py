"""Runs a codec's encoder on the host, as a traced search takes much time and memory."""

from typing import Any

import jax
import numpy as np

from anyquant import Codec, use_backend
from anyquant.dispatch.codecs import encode_blocks
from anyquant.extend import Array


def encode_on_host(levels: jax.Array, codec: Codec) -> Array:
    def encode(blocks: Any) -> Array:
        with use_backend("numpy"):
            return encode_blocks(np.asarray(blocks), codec, np.ones(len(blocks), np.float32))

    codes = jax.ShapeDtypeStruct((levels.shape[0], codec.nbytes), np.uint8)  # type: ignore[no-untyped-call]
    return jax.pure_callback(encode, codes, jax.lax.stop_gradient(levels), vmap_method="sequential")
