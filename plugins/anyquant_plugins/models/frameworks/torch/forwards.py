"""The forward passes in which attention and recurrent modules call their layers.

Torch's own read the weights, so no layer could see its input or multiply by packed codes.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from anyquant_backends.torch.internals import ComputedRecurrentWeights, children_of, hooks_of


def _project(owner: nn.Module, name: str, parameter: str, x: Tensor, bias: Any) -> Tensor:
    if (layer := children_of(owner).get(name)) is None:
        return functional.linear(x, getattr(owner, parameter), bias)
    y: Tensor = layer(x)
    return y if bias is None else y + bias.to(y.dtype)


class _Attention(nn.MultiheadAttention):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if _has_extra_keys(self) or query.is_nested or (is_causal and attn_mask is None):
            rest = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            return super().forward(query, key, value, *rest)
        axis = -2 if self.batch_first else 0  # This is the axis of the sequence.
        q, k, v = (
            torch.unflatten(x.movedim(axis, -2), -1, (self.num_heads, -1)).transpose(-2, -3)
            for x in self._projected(query, key, value)
        )
        mask, weights = None, None
        if attn_mask is not None:
            mask = _additive(attn_mask, q)
            mask = torch.unflatten(mask, 0, q.shape[:-2]) if mask.ndim == 3 else mask
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q)[..., None, None, :]
            mask = padding if mask is None else mask + padding
        dropout = self.dropout if self.training else 0.0
        if need_weights:
            scores = q / math.sqrt(self.head_dim) @ k.mT
            weights = (scores if mask is None else scores + mask).softmax(-1)
            weights = functional.dropout(weights, dropout)
            mixed, weights = weights @ v, weights.mean(-3) if average_attn_weights else weights
        else:
            causal = is_causal and key_padding_mask is None
            mask = None if causal else mask
            mixed = functional.scaled_dot_product_attention(q, k, v, mask, dropout, causal)
        return self.out_proj(mixed.transpose(-2, -3).flatten(-2).movedim(-2, axis)), weights

    def _projected(self, *inputs: Tensor) -> list[Tensor]:
        bias, parts = self.in_proj_bias, []
        is_joint = self.kdim == self.vdim == self.embed_dim
        for at, (name, x) in enumerate(zip("qkv", inputs, strict=True)):
            if not is_joint:
                own = None if bias is None else bias.chunk(3)[at]
                parts.append(_project(self, f"{name}_proj", f"{name}_proj_weight", x, own))
                continue
            if not at or x is not inputs[at - 1]:
                joint = _project(self, "in_proj", "in_proj_weight", x, bias).chunk(3, -1)
            parts.append(joint[at])
        return parts


def _has_extra_keys(attention: nn.MultiheadAttention) -> bool:
    return attention.bias_k is not None or attention.add_zero_attn


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.is_floating_point():
        return mask.to(like.dtype)
    return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)


class _Cell(nn.RNNCellBase):
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        zeros = input.new_zeros((*input.shape[:-1], self.hidden_size))
        is_lstm = isinstance(self, nn.LSTMCell)
        h, c = (zeros, zeros) if hx is None else hx if is_lstm else (hx, hx)
        if input.ndim > 2 or not h.shape == c.shape == zeros.shape:
            return super().forward(input, hx)  # Torch says what is wrong.
        given = _project(self, "ih", "weight_ih", input, self.bias_ih)
        kept = _project(self, "hh", "weight_hh", h, self.bias_hh)
        if is_lstm:
            enter, forget, new, leave = (given + kept).chunk(4, -1)
            c = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
            return leave.sigmoid() * c.tanh(), c
        if isinstance(self, nn.GRUCell):
            (reset, update, _), width = (given + kept).sigmoid().chunk(3, -1), self.hidden_size
            new = (given[..., -width:] + reset * kept[..., -width:]).tanh()
            return new + update * (h - new)
        return (given + kept).relu() if self.nonlinearity == "relu" else (given + kept).tanh()


class _Recurrent(ComputedRecurrentWeights):
    def forward(self, input: Any, hx: Any = None) -> Any:
        for layer in map(children_of(self).get, _FIRST_LAYERS):
            if layer is not None and hooks_of(layer)[0]:  # Calibration only looks at the input.
                layer(input.data if isinstance(input, PackedSequence) else input)
        return super().forward(input, hx)


_FIRST_LAYERS = ("ih_l0", "ih_l0_reverse")
FORWARDS: dict[type[nn.Module], type] = {
    nn.MultiheadAttention: _Attention,
    **{own: type(own.__name__, (_Cell, own), {}) for own in (nn.RNNCell, nn.LSTMCell, nn.GRUCell)},
    **{own: type(own.__name__, (_Recurrent, own), {}) for own in (nn.RNN, nn.LSTM, nn.GRU)},
}


def is_bypassed(owner: nn.Module, name: str) -> bool:
    """Return whether a module may use the weight of one of its layers without calling the layer."""
    stock = next((stock for stock in FORWARDS if isinstance(owner, stock)), None)
    if stock is None:
        return False
    if type(owner).forward not in (stock.forward, FORWARDS[stock].forward):  # type: ignore[attr-defined]
        return name == "out_proj" or name not in children_of(owner)
    if isinstance(owner, nn.MultiheadAttention):
        return _has_extra_keys(owner)
    return isinstance(owner, nn.RNNBase) and name not in _FIRST_LAYERS
