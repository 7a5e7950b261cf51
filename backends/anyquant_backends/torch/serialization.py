"""Lets ``torch.load`` read quantized tensors without ``weights_only=False``.

``import anyquant`` has this module imported as soon as Torch is, so it must stay light.
"""

import torch

import anyquant as aq
from anyquant.dispatch.permutation import Permutation

_FORMATS = aq.Int, aq.Float, aq.Codebook, aq.PowerOfTwo
torch.serialization.add_safe_globals(
    [aq.QuantizedTensor, aq.Params, aq.Scheme, Permutation, *_FORMATS]
)
