"""Small models that are prepared for training in each way, and a record of how they train."""

import torch
from torch import nn

import anyquant as aq

STOCHASTIC = aq.FP8Config("e4m3", stochastic_rounding=True, nonfinite="propagate")
PREPARATIONS = {
    "fp8": aq.prepare_fp8,
    "fp8-stochastic": lambda model: aq.prepare_fp8(model, forward=STOCHASTIC, backward=STOCHASTIC),
    "static": lambda model: aq.prepare_qat(model, "int4-row", activations="int8-asym"),
    "histogram": lambda model: aq.prepare_qat(model, "int8", activations="int4", observer="mse"),
    "learned": lambda model: aq.prepare_qat(
        model, "int4-row", activations="int8", learn_scales=True
    ),
}


class Block(nn.Module):
    """It calls one of its layers twice."""

    def __init__(self):
        super().__init__()
        self.twice, self.once = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return x + self.once(self.twice(3 * self.twice(x).tanh()).tanh())


class Network(nn.Module):
    """It calls its block twice, each time through ``run``."""

    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        self.first, self.block, self.run = nn.Linear(16, 16), Block(), run

    def forward(self, x):
        return self.run(self.block, self.run(self.block, self.first(x)))


def prepared(kind, *arguments):
    torch.manual_seed(0)
    return PREPARATIONS[kind](Network(*arguments))


def batches(steps=3, parts=2):
    """Return each step's parts. Their ranges differ, so that a scale from another call shows."""
    values = torch.randn(steps, parts, 8, 16, generator=torch.Generator().manual_seed(1))
    return values * (1 + torch.arange(steps * parts).reshape(steps, parts, 1, 1))


def accumulate(model, parts):
    for x in parts:
        model(x).square().sum().backward()


def train(model, steps, backward=accumulate, wrapped=None):
    """Return the gradients and the state after each step."""
    optimizer, record = torch.optim.SGD(model.parameters(), 1e-6), []
    for parts in steps:
        optimizer.zero_grad()
        backward(model if wrapped is None else wrapped, parts)
        gradients = {name: _whole(each.grad) for name, each in model.named_parameters()}
        optimizer.step()
        state = {name: _whole(each) for name, each in model.state_dict().items()}
        record.append({"gradients": gradients, "state": state})
    return record


def _whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.clone()


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
