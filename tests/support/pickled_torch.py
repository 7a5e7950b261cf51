"""What unpickled Torch objects and models compute, as JSON; see pickled.py."""

import copy
import json
import sys

import torch
from torch import nn

from paths import FIXTURES
from pickled import behaviour, digest, sample

TOKENS = torch.arange(12).reshape(2, 6)


class Attention(nn.Module):
    """It hands keys and values to a cache, as the attention of transformers does."""

    def __init__(self):
        super().__init__()
        self.k_proj, self.v_proj = nn.Linear(32, 32), nn.Linear(32, 32)

    def forward(self, x, past_key_values=None):
        keys, values = self.k_proj(x), self.v_proj(x)
        if past_key_values is not None:
            keys, values = past_key_values.update(keys, values, 0)
        return x + keys * values


class Model(nn.Module):
    """The fixtures name this class and ``Attention``, so both must stay in this module."""

    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(12, 32), nn.Conv1d(6, 6, 1)
        self.attention, self.last = Attention(), nn.Linear(32, 4)

    def forward(self, tokens):
        return self.last(self.attention(self.conv(self.table(tokens))))


def outputs(model):
    with torch.no_grad():
        return model.eval()(TOKENS).flatten().tolist()


def released_state(model):
    """The state dict as release 0.1.0 wrote it. Its digests are recorded from that release."""
    state = {key: value for key, value in model.state_dict().items() if ".observed." not in key}
    state |= {key: value.byte() for key, value in state.items() if key.endswith(".header")}
    for name, module in model.named_modules():
        if hasattr(module, "quantizer"):
            state = {key: value for key, value in state.items() if not key.startswith(f"{name}.")}
            for key, value in module.quantizer.state_dict().items():
                state[f"{name}.{key}"] = torch.as_tensor(value)
    return state


def model_behaviour(name, model):
    """A model's state and outputs. A model in training then takes a step and is converted."""
    import anyquant as aq

    state = {key: digest(value) for key, value in released_state(model).items()}
    found = {"state": state, "outputs": outputs(copy.deepcopy(model))}
    if name.startswith(("qat", "fp8")):
        model.train()(TOKENS).square().mean().backward()
        found["gradients"] = dict(model.named_parameters())["conv.weight"].grad.flatten().tolist()
        found["converted"] = outputs(aq.convert_model(model))
    return found


def load(release, name):
    return torch.load(FIXTURES / release / f"torch-{name}.pt", weights_only=False)


def torch_behaviour(name, value):
    if isinstance(value, nn.Module):
        return model_behaviour(name, value)
    return behaviour(value, torch.from_numpy(sample(9)))


if __name__ == "__main__":
    assert "anyquant" not in sys.modules
    release, *names = sys.argv[1:]
    print(json.dumps({name: torch_behaviour(name, load(release, name)) for name in names}))
