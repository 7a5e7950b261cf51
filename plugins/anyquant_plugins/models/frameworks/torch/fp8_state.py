"""The state of a layer's ``FP8Quantizer``, in the fixed arrays of state dicts and CUDA graphs."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import anyquant as aq
from anyquant.common.arrays import Shape, is_on_device
from anyquant.observers.delayed import DelayedState
from anyquant.observers.traced_state import either
from anyquant_plugins.models.frameworks.torch.quantizers import header_bytes
from anyquant_plugins.models.frameworks.torch.stateful import kept


def keep(
    quantizer: aq.FP8Quantizer,
    state: DelayedState | None,
    advances: bool | Tensor,
    counts_on_host: bool,
) -> None:
    """Give the quantizer the state after one more cast, if that cast ``advances`` it."""
    calls, rule = quantizer._calls + advances, quantizer._delay
    if state is not None and rule is not None and is_on_device(state.scale):
        # A captured graph needs arrays whose shapes never change, and a count on the device.
        history, missing = state.history, rule.history_window - len(state.history)
        if missing and not callable(rule.amax):
            history = torch.cat([history[:1].repeat_interleave(missing, 0), history])
        if len(history) == rule.history_window and not counts_on_host:
            calls = kept(quantizer._calls, history.new_zeros((), dtype=torch.int64) + calls)
        before, after = vars(quantizer._state or state), {**vars(state), "history": history}
        state = DelayedState(
            *(kept(before[name], either(advances, after[name], before[name])) for name in after)
        )
    quantizer._state, quantizer._calls = state, calls


def state_of(quantizer: aq.FP8Quantizer) -> dict[str, Tensor]:
    return {name: torch.as_tensor(array) for name, array in quantizer.state_dict().items()}


def saved_state(quantizer: aq.FP8Quantizer, shape: Shape) -> dict[str, Tensor]:
    """Return the state in a form that can be averaged, or filled in place.

    Its shapes and its header never change, and the history's unused rows hold -1.
    """
    state = state_of(quantizer)
    fields = json.loads(header_bytes(state.pop("header")))
    blank = quantizer.init(torch.zeros((), dtype=torch.float32).expand(shape))
    saved = {**blank, **state, "calls": torch.tensor(fields["calls"])}
    if "history" in blank:
        used = state.get("history", blank["history"][:0])
        unused = max(len(blank["history"]) - len(used), 0)
        saved["history"] = torch.cat([used.new_full((unused, *used.shape[1:]), -1), used])
    return {"header": _header_for({**fields, "calls": 0}).float(), **saved}


def _header_for(fields: Mapping[str, Any]) -> Tensor:
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def quantizer_state(saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Turn the result of ``saved_state`` back into an ``FP8Quantizer``'s state dict."""
    state = dict(saved)
    try:
        fields = {**json.loads(header_bytes(state.pop("header"))), "calls": int(state.pop("calls"))}
    except (ValueError, TypeError) as error:
        raise aq.FileFormatError(f"the FP8 state's header is damaged: {error}") from None
    if "history" in state:
        history = state["history"]
        state["history"] = history[~(history < 0).reshape(len(history), -1).any(dim=1)]
        state |= {name: state[name].long() for name in state.keys() & {"overflows", "underflows"}}
    return {"header": _header_for(fields), **(state if len(state.get("history", ())) else {})}
