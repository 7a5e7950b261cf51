"""``aq.export_model`` to ONNX, checked in ONNX Runtime against the quantized model itself."""

import copy
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import anyquant as aq

pytestmark = [
    pytest.mark.needs("torch", "onnx", "onnxruntime", "onnxscript"),
    pytest.mark.versions,
    pytest.mark.filterwarnings("error::anyquant.AnyquantWarning"),
]

STATIC = {"method": "mse", "activations": "int8-asym"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(*self.normed(3), nn.ReLU(), nn.MaxPool2d(2))
        self.branch = nn.Sequential(*self.normed(16), nn.ReLU(), *self.normed(16))
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(16, 10)

    @staticmethod
    def normed(inputs):
        norm = nn.BatchNorm2d(16)
        for values in (norm.weight.data, norm.bias.data, norm.running_mean):
            values.normal_()  # Some of the gains are negative.
        return nn.Conv2d(inputs, 16, 3, padding=1, bias=False), norm

    def forward(self, images):
        x = self.stem(images)
        return self.head(self.pool(torch.relu(x + self.branch(x))).flatten(1))


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 8))


def session_of(path, optimized=None):
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(optimized)
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def run(path, *inputs):
    session = session_of(path)
    feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def kernels_of(path):
    session_of(path, optimized := path.with_name("optimized.onnx"))
    return Counter(node.op_type for node in onnx.load(optimized).graph.node)


@pytest.mark.parametrize("scheme", ["int8-row", "int4-asym-g32", "int3-g32", "fp8_e4m3-row"])
def test_the_graph_holds_the_model_s_own_weights(path, scheme):
    model, x = aq.quantize_model(mlp(), scheme), torch.randn(5, 7, 64)
    before = copy.deepcopy(model.state_dict())
    aq.export_model(model, path, example=torch.randn(2, 3, 64))
    torch.testing.assert_close(run(path, x), model(x))
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())
    assert path.stat().st_size < 2 * (64 * 96 + 96 * 8)
    assert [each.name for each in path.parent.iterdir()] == [path.name]


@pytest.mark.parametrize("activations", ["int8-asym", "int8", "int8-row", "uint8-row"])
@pytest.mark.parametrize("shape", [(6, 64), (3, 5, 64)], ids=str)
def test_inputs_are_rounded_as_in_the_model(path, activations, shape):
    x, is_static = torch.randn(shape), not activations.endswith("row")
    calibration = [x] if is_static else None
    model = aq.quantize_model(mlp(), "int7-row", activations=activations, calibration=calibration)
    aq.export_model(model, path, example=x)
    # Leaving the rounding out would give about 40 dB.
    assert aq.error(model(x[1:]).detach(), run(path, x[1:])).sqnr_db > 60
    assert activations == "uint8-row" or not kernels_of(path).keys() & {"MatMul", "Gemm"}


def test_a_residual_network_stays_in_integers(path):
    model, images, other = Residual().eval(), torch.randn(16, 3, 16, 16), torch.randn(3, 3, 16, 16)
    aq.quantize_model(model, "uint8-row", **STATIC, calibration=[images])
    aq.export_model(model, path, example=images)
    kernels = kernels_of(path)
    assert (kernels["QLinearConv"], kernels["QLinearAdd"], kernels["QuantizeLinear"]) == (3, 1, 1)
    assert not kernels.keys() & {"Conv", "Gemm", "Relu", "BatchNormalization", "DequantizeLinear"}
    assert kernels["Add"] == kernels["QGemm"] == 1  # This adds the head's bias.
    assert aq.error(model(other).detach(), run(path, other)).sqnr_db > 33


@pytest.mark.parametrize("scheme", ["int8", "int8-asym-row", "int4-g16"])
def test_folding_a_batch_norm_changes_no_result(path, scheme):
    model, images = aq.quantize_model(Residual().eval(), scheme), torch.randn(2, 3, 16, 16)
    aq.export_model(model, path, example=images[:1])
    torch.testing.assert_close(run(path, images), model(images), atol=1e-4, rtol=1e-4)


@pytest.mark.needs("transformers")
@pytest.mark.parametrize(("kind", "static"), [("bert", True), ("gpt2", False), ("llama", False)])
def test_a_transformer_takes_any_batch_and_length(path, kind, static):
    import transformers as hf

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **sizes)).eval()

    def batch(*shape):
        mask = torch.ones(shape, dtype=torch.int64)
        mask[0, -2:] = 0
        return hf.BatchEncoding({"input_ids": torch.randint(50, shape), "attention_mask": mask})

    example, other = batch(8, 12), batch(3, 7)
    options = {"activations": "int8-asym", "calibration": [example]} if static else {}
    aq.export_model(aq.quantize_model(model, "uint8-row", **options), path, example=example)
    expected = model(**other).last_hidden_state.detach()
    assert aq.error(expected, run(path, *other.values())).sqnr_db > (55 if static else 100)
    assert session_of(path).get_outputs()[0].name == "last_hidden_state"


def test_a_bfloat16_model_in_training_mode_is_exported_for_inference(path):
    model = aq.quantize_model(nn.Sequential(nn.Dropout(0.5), mlp()), "int8-row").bfloat16()
    x = torch.randn(4, 64)
    aq.export_model(model, path, example=(x.bfloat16(),))
    assert model.training
    assert aq.error(model.eval().float()(x).detach(), run(path, x)).sqnr_db > 100


def test_an_untypical_example_gets_a_warning(path):
    model, images = Residual().eval(), torch.randn(4, 3, 16, 16)
    aq.quantize_model(model, "uint8-row", **STATIC, calibration=[20 * images])
    with pytest.warns(aq.AnyquantWarning, match="give a batch of typical inputs"):
        aq.export_model(model, path, example=images)


@pytest.mark.parametrize(
    ("options", "example", "error", "message"),
    [
        ({}, None, aq.OptionError, "pass example=batch"),
        ({}, np.zeros((1, 64), np.float32), aq.DTypeError, "holds no Torch tensor"),
        ({}, torch.zeros(1, 63), aq.OptionError, "cannot run on the example"),
        ({}, torch.zeros(0, 64), aq.OptionError, "is empty"),
        ({"scheme": "nf4"}, torch.zeros(1, 64), aq.SchemeError, "nf4"),
        ({"activations": "fp8-row"}, torch.zeros(1, 64), aq.SchemeError, "activations"),
    ],
)
def test_a_refused_export_keeps_the_earlier_file(path, options, example, error, message):
    model = aq.quantize_model(mlp(), **{"scheme": "int8-row"} | options)
    path.write_bytes(b"earlier")
    with pytest.raises(error, match=message):
        aq.export_model(model, path, example=example, force=True)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"earlier"]


def test_a_model_that_branches_on_its_data_is_refused(path):
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    model = aq.quantize_model(Branching(nn.Linear(8, 8)), "int8-row")
    with pytest.raises(aq.CheckpointError, match="cannot record the model as a graph"):
        aq.export_model(model, path, example=torch.ones(2, 8))
    assert not list(path.parent.iterdir())


def test_only_a_graph_takes_an_example(tmp_path):
    with pytest.raises(aq.OptionError, match="takes no example"):
        aq.export_model(aq.quantize_model(mlp(), "int8"), tmp_path / "out", example=torch.ones(64))


def test_attention_stays_packed_and_recurrent_weights_are_decoded(path):
    x = torch.randn(2, 5, 32)
    layers = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), nn.GRU(32, 8)
    model = aq.quantize_model(nn.Sequential(*layers).eval(), "int8-row")
    with pytest.warns(aq.AnyquantWarning, match="holds the recurrent weights decoded"):
        aq.export_model(model, path, example=x)
    torch.testing.assert_close(run(path, x), model(x)[0])
    assert sum(node.op_type == "DequantizeLinear" for node in onnx.load(path).graph.node) == 4
    with pytest.raises(aq.CheckpointError, match="recurrent weights decoded"):
        aq.export_model(model[1], path, example=x, force=True)
