"""GGUF's block formats beside the gguf package and ggml's own encoder."""

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import anyquant as aq
import libggml
from anyquant_plugins.ggml import from_bytes, to_bytes
from libggml import gguf_type
from samples import weights

pytestmark = pytest.mark.needs("gguf")

SPANNED = ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"]
SEARCHED = ["iq4_nl", "iq4_xs", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k"]


@pytest.fixture(scope="module")
def awkward():
    """Rows from far below fp16's scales to near their top, with zeros, ties and constants."""
    x = weights((64, 512)) * np.geomspace(1e-12, 1e3, 64, dtype=np.float32)[:, None]
    x[0], x[1], x[2], x[3] = 0, -0.0, 3, -3
    x[4:12] = np.round(weights((8, 512)) * 4) / 2 + 0.0
    x[12], x[13], x[14] = np.tile([1, -1], 256), np.tile([-1, 1], 256), np.abs(x[60])
    return x


@pytest.fixture(scope="module")
def matrices():
    """The first rows of every linear layer of distilgpt2, and of its embedding."""
    with safe_open(hf_hub_download("distilbert/distilgpt2", "model.safetensors"), "np") as file:
        names = [name for name in list(file.keys()) if ".c_" in name and name.endswith("weight")]
        found = {name: file.get_slice(name)[:, :48].T.copy() for name in names}
        return found | {"embedding": file.get_slice("transformer.wte.weight")[:48]}


@pytest.mark.parametrize("name", SPANNED)
@pytest.mark.parametrize("backend", ["numpy", "reference"])
def test_minmax_gives_the_gguf_package_s_bytes(awkward, name, backend):
    data = to_bytes(aq.quantize(awkward, name, backend=backend))
    np.testing.assert_array_equal(data, gguf.quantize(awkward, gguf_type(name)))


@pytest.mark.parametrize("name", SPANNED + SEARCHED)
@pytest.mark.parametrize("method", ["minmax", "mse", "percentile"])
def test_the_gguf_package_decodes_our_bytes_to_our_values(awkward, name, method):
    q = aq.quantize(awkward, name, method=method)
    np.testing.assert_array_equal(gguf.dequantize(to_bytes(q), gguf_type(name)), q.dequantize())


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", SPANNED + SEARCHED)
def test_we_decode_ggml_s_bytes_to_its_values(awkward, name):
    data = libggml.quantize(awkward, name)
    q = from_bytes(data, name, awkward.shape)
    np.testing.assert_array_equal(q.dequantize(), gguf.dequantize(data, gguf_type(name)))
    np.testing.assert_array_equal(to_bytes(q), data)


def ggml_values(x, name, importance=None):
    return gguf.dequantize(libggml.quantize(x, name, importance), gguf_type(name))


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", SEARCHED)
def test_no_layer_has_more_error_than_under_ggml(matrices, name):
    assert len(matrices) == 25
    for layer, x in matrices.items():
        ours = [aq.error(x, aq.quantize(x, name, method=m)).mse for m in ("mse", "minmax")]
        assert ours[0] <= ours[1] <= np.mean((ggml_values(x, name) - x) ** 2), layer


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", SPANNED[1:] + SEARCHED)
def test_nor_with_importances(matrices, name):
    for layer, x in list(matrices.items())[::5]:
        importance = np.exp(np.random.default_rng(0).normal(size=x.shape[1])).astype(np.float32)
        ours = aq.fake_quantize(x, name, method="mse", importance=importance)
        errors = [
            ((v - x) ** 2 * importance).sum() for v in (ours, ggml_values(x, name, importance))
        ]
        assert errors[0] <= errors[1], layer


@pytest.mark.llama_cpp
@pytest.mark.parametrize("name", SEARCHED)
def test_ternary_weights_come_back_almost_exactly(name):
    x = np.sign(np.round(weights((8, 512))))
    ours = np.abs(aq.fake_quantize(x, name) - x).max()
    assert ours <= max(np.abs(ggml_values(x, name) - x).max(), 2.0**-9)


@pytest.mark.llama_cpp
@pytest.mark.parametrize("method", ["minmax", "mse"])
def test_ggml_decodes_nvfp4_to_our_values_but_for_the_tensor_scale(awkward, method):
    q = aq.quantize(awkward, "nvfp4", method=method, scale_params=aq.Params(2.0))
    data = to_bytes(q)
    np.testing.assert_array_equal(libggml.dequantize(data, "nvfp4") * 2, q.dequantize())
    same = from_bytes(data, "nvfp4", q.shape, q.parts["scale"].scale)
    np.testing.assert_array_equal(same.dequantize(), q.dequantize())
    with pytest.raises(aq.OptionError, match="tensor_scale"):
        from_bytes(data, "nvfp4", q.shape)
