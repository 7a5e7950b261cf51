"""The work on a model grows no faster than its number of layers."""

from functools import partial

import pytest
import torch
from torch import nn

import anyquant as aq
from work import assert_linear

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


def network(count):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(count)))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "minmax", "activations": "int8"},
        {"method": "gptq"},
        {"method": "gptq", "bits": 9},
    ],
    ids=str,
)
def test_calibration_is_linear_in_the_blocks(options):
    def prepare(count):
        model, batches = network(count), [torch.randn(16, 8)]
        return partial(aq.quantize_model, model, "int4-row", calibration=batches, **options)

    assert_linear(prepare, 10)
