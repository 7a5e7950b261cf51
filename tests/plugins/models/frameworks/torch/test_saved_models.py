"""A file that an earlier release's ``aq.save_model`` wrote."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

import anyquant as aq
from paths import FIXTURES

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]

FIXTURE = FIXTURES / "model-v1.safetensors"


def test_a_model_of_version_1_opens():
    model = aq.load_model(nn.Sequential(nn.Linear(4, 2)), FIXTURE)
    assert model[0].weight.tolist() == [[1, -2, 3, 7], [2, 4, -6, 14]]
    # Inputs are rounded to whole numbers from -5 to 250, and the biases are 0.5 and -0.5.
    assert model(torch.tensor([[1.25, 0, -9, 2]])).tolist() == [[0.5, 59.5]]


@pytest.mark.parametrize("header", ["0.weight_quantizer.header", "0.input_quantizer.header"])
def test_a_newer_model_is_refused(tmp_path, header):
    state = aq.load(FIXTURE)
    newer = bytes(state[header]).replace(b'"version":1', b'"version":4')
    aq.save(tmp_path / "newer.safetensors", state | {header: np.frombuffer(newer, np.uint8)})
    with pytest.raises(aq.FileFormatError, match=r"version is 4, .* reads up to 3; upgrade"):
        aq.load_model(nn.Sequential(nn.Linear(4, 2)), tmp_path / "newer.safetensors")


def test_a_released_pickle_of_a_transformers_model_finds_its_save_pretrained():
    save_pretrained = pickle.loads(b"canyquant_backends.torch.adapter\n_refuse_to_save\n.")
    with pytest.raises(aq.CheckpointError, match="save_pretrained cannot save"):
        save_pretrained("folder")


def test_a_released_model_whose_attention_and_recurrent_weights_are_floats_opens():
    def built():
        return nn.ModuleList([nn.MultiheadAttention(8, 2), nn.GRU(8, 4), nn.Linear(4, 2)]).eval()

    path, x = FIXTURES / "attention-3baed95.safetensors", torch.linspace(-2, 2, 16).reshape(2, 8)
    from_state = aq.quantize_model(built(), "int8-row", ignore=["in_proj", "ih*", "hh*"])
    from_state.load_state_dict(aq.load(path, backend="torch"))
    expected = torch.tensor([[-0.6455645, -0.6588801], [-0.7282572, -0.7692261]])
    for attention, recurrent, head in (aq.load_model(built(), path), from_state):
        torch.testing.assert_close(head(recurrent(attention(x, x, x)[0])[0]), expected)
