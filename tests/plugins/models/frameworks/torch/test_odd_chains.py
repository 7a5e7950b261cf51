"""Rewrites and block methods on models that are not a plain stack of blocks."""

import copy

import pytest
import torch
from torch import nn

import anyquant as aq

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.filterwarnings("ignore::anyquant.AnyquantWarning"),
]


class Shift(nn.Module):
    def forward(self, x):
        return x.sub_(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(32, 32), nn.Linear(32, 32)
        self.lstm = nn.LSTM(32, 32, 2, batch_first=True)

    def forward(self, x):
        return self.last(self.lstm(self.first(x))[0])


class Translator(nn.Transformer):
    def __init__(self):
        super().__init__(32, 2, 1, 1, 32, batch_first=True)

    def forward(self, x):
        return super().forward(x, x[:, :5] * 2)


def mlp(change=lambda layers: None):
    layers = [Shift(), nn.Linear(32, 32), nn.ReLU(inplace=True), nn.Linear(32, 32)]
    layers += [nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(32, 32)]
    change(layers)
    return nn.Sequential(*layers)


def transposed():
    layers = nn.Conv1d(8, 16, 3), nn.BatchNorm1d(16), nn.ReLU(), nn.ConvTranspose1d(16, 16, 3)
    return nn.Sequential(*layers, nn.ReLU(), nn.Conv1d(16, 16, 3))


MODELS = {
    "one layer": lambda: nn.Linear(32, 32),
    "transformer": Translator,
    "recurrent": Recurrent,
    "in place": mlp,
    "bfloat16": lambda: mlp().bfloat16(),
    "called twice": lambda: mlp(lambda layers: layers.insert(5, layers[3])),
    "shared": lambda: mlp(lambda layers: setattr(layers[3], "weight", layers[1].weight)),
    "transposed": transposed,
}


@pytest.mark.parametrize("method", ["rotate", "equalize", "mse,tuned"])
@pytest.mark.parametrize("name", MODELS)
def test_a_chain_keeps_the_function_the_mode_and_the_data(name, method):
    torch.manual_seed(0)
    model = MODELS[name]()
    x = torch.randn(8, 8, 32).to(next(model.parameters()).dtype)
    original, batch = copy.deepcopy(model).eval(), x.clone()
    options = {"steps": 2} if "tuned" in method else {}
    aq.quantize_model(model, "int6-g32", method=method, calibration=[batch], **options)
    assert all(module.training for module in model.modules())
    assert torch.equal(batch, x)
    with torch.no_grad():
        assert aq.error(original(x.clone()).float(), model.eval()(x).float()).sqnr_db > 28
