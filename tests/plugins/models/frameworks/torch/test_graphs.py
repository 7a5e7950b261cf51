"""Quantized and prepared models under torch.compile, torch.export, tracing and ONNX export."""

import copy
import io
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyquant as aq
from training_runs import PREPARATIONS, Network, assert_equal, batches, prepared, train

pytestmark = [
    pytest.mark.needs("torch"),
    pytest.mark.versions,
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
X, OTHER = batches(1)[0]


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def one_graph(model, backend="aot_eager"):
    return torch.compile(model, fullgraph=True, backend=backend)


def layers():
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))


def w8a8():
    return aq.quantize_model(layers(), "int8-row", activations="int8-asym", calibration=[X]).eval()


def static_qat(**options):
    model = aq.prepare_qat(layers(), "int4-row", activations="int8-asym", **options)
    model(X)
    return model.eval()


def with_gradient(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y, torch.autograd.grad(y.square().sum(), x)


@pytest.mark.parametrize("kind", [kind for kind in PREPARATIONS if kind != "histogram"])
def test_a_prepared_model_trains_as_one_graph(kind):
    model, eager = prepared(kind), prepared(kind)
    compiled = one_graph(model)
    torch.testing.assert_close(train(model, batches(), wrapped=compiled), train(eager, batches()))
    with torch.no_grad():
        assert_equal(compiled.eval()(X), model(X))


@pytest.mark.parametrize("kind", ["fp8", "static"])
@pytest.mark.parametrize("inside", [True, False], ids=["compile-outside", "compile-inside"])
def test_compiling_combines_with_checkpointing(kind, inside):
    run = partial(checkpoint, use_reentrant=False)
    model = prepared(kind, run if inside else lambda block, x: run(one_graph(block), x))
    found = train(model, batches(), wrapped=one_graph(model) if inside else None)
    torch.testing.assert_close(found, train(prepared(kind), batches()))


def test_copies_share_a_graph_but_not_their_state():
    first = aq.prepare_fp8(nn.Linear(16, 4))
    second = copy.deepcopy(first)
    one_graph(first)(X)
    with torch.compiler.set_stance("fail_on_recompile"):
        one_graph(second)(2 * X)
    scales = [each.state_dict()["input_quantizer.scale"] for each in (first, second)]
    assert scales[1] == 2 * scales[0]


def test_inductor_trains_with_eager_s_gradients():
    def build():
        torch.manual_seed(0)
        parts = [nn.Linear(16, 16, bias=False) for _ in range(2)]
        return nn.Sequential(aq.prepare_fp8(parts[0]), PREPARATIONS["static"](parts[1]))

    model = build()
    found = train(model, batches(), wrapped=one_graph(model, "inductor"))
    torch.testing.assert_close(found, train(build(), batches()))


@pytest.mark.parametrize(
    ("scheme", "activations"), [("int4-asym-g8", None), ("nvfp4", "nvfp4"), ("nf4", "int8")]
)
def test_a_packed_model_is_one_graph(scheme, activations):
    calibration = [X] if activations == "int8" else None
    model = aq.quantize_model(Network(), scheme, activations=activations, calibration=calibration)
    compiled = one_graph(model)
    for x in (X, OTHER[:5]):
        assert_equal(with_gradient(compiled, x), with_gradient(model, x))


def test_packed_embeddings_and_convolutions_compile():
    model = nn.Sequential(nn.Embedding(20, 16), nn.Conv1d(3, 4, 2))
    aq.quantize_model(model, "int8-row", activations="int8-row", include="0")
    compiled, tokens = one_graph(model), torch.tensor([[3, 19, 0]])
    assert_equal(compiled(tokens), model(tokens))
    with pytest.raises(IndexError):
        compiled(tokens + 1)


def test_a_seed_and_a_scale_of_scales_may_be_inputs_of_a_graph():
    def rounded(x, scale, seed):
        options = {"scale_params": aq.Params(scale), "rounding": "stochastic", "seed": seed}
        return aq.fake_quantize(x, "nvfp4", **options)

    compiled = one_graph(rounded)
    for scale, seed in ((0.01, 1), (0.3, 2)):
        assert_equal(compiled(X, torch.tensor(scale), torch.tensor(seed)), rounded(X, scale, seed))
    unseeded = one_graph(partial(aq.fake_quantize, scheme="int4", rounding="stochastic"))
    assert not torch.equal(unseeded(X), unseeded(X))


class Halves:
    """A format that the core does not know."""

    name, bits, min, max = "halves", 3, -2.0, 1.5

    def encode(self, values, rounding):
        xp = aq.extend.namespace(values)
        return xp.astype(xp.clip(rounding.to_integer(2 * values), -4, 3) + 4, xp.int32)

    def decode(self, codes):
        xp = aq.extend.namespace(codes)
        return (xp.astype(codes, xp.float32) - 4) / 2


def test_a_plugin_s_format_passes_through_the_operators():
    class Plugin:
        @aq.hookimpl
        def anyquant_formats(self, register):
            register("halves", lambda: element)

    element = Halves()
    with aq.extend.use_plugin(Plugin(), "halves"):
        model = aq.quantize_model(layers(), "halves-g8", method="minmax", activations="halves-row")
        assert_equal(with_gradient(one_graph(model), X), with_gradient(model, X))
        assert_equal(torch.export.export(model, (X,)).module()(OTHER), model(OTHER))


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("architecture", ["Llama", "Mixtral"])
def test_a_loaded_checkpoint_is_one_graph(architecture, tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_local_experts": 2} if architecture == "Mixtral" else {}
    config = getattr(transformers, f"{architecture}Config")(**sizes, **heads, **experts)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "float")
    aq.quantize_checkpoint(tmp_path / "float", tmp_path / "int4", "int4-g32")
    model, tokens = aq.load_pretrained(tmp_path / "int4"), torch.tensor([[1, 2, 3]])
    if experts:
        model.set_experts_implementation("batched_mm")
    with torch.no_grad():
        torch.testing.assert_close(one_graph(model)(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("build", [w8a8, static_qat, partial(static_qat, learn_scales=True)])
def test_an_exported_model_computes_the_same(build, strict):
    model, rows = build(), [{0: torch.export.Dim("rows")}]
    exported = torch.export.export(model, (X,), dynamic_shapes=rows, strict=strict).module()
    assert_equal(with_gradient(exported, OTHER[:5]), with_gradient(model, OTHER[:5]))


def test_another_process_loads_an_export_after_one_import(tmp_path):
    models = [w8a8(), static_qat()]
    for index, model in enumerate(models):
        torch.export.save(torch.export.export(model, (X,)), tmp_path / f"{index}.pt2")
    torch.save([OTHER, [model(OTHER) for model in models]], tmp_path / "expected.pt")
    code = """if True:
        import torch, anyquant
        from anyquant_backends.torch_toolkit import TorchRunner, install_packed
        x, expected = torch.load("expected.pt")
        for index, y in enumerate(expected):
            print(torch.equal(torch.export.load(f"{index}.pt2").module()(x), y))
    """
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.stdout.split() == ["True", "True"], done.stderr


@pytest.mark.parametrize("record", [torch.export.export, torch.jit.trace])
def test_running_scales_are_not_exported(record):
    with pytest.raises(aq.CalibrationError, match=r"call model\.eval"):
        record(static_qat().train(), (X,))
    with pytest.raises(aq.CalibrationError, match="convert_model first"):
        record(aq.prepare_fp8(layers()).eval(), (X,))


@pytest.mark.parametrize("build", [w8a8, static_qat])
def test_a_traced_model_follows_its_input(build):
    model, file = build(), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, X), file)
    file.seek(0)
    assert_equal(torch.jit.load(file)(OTHER[:5]), model(OTHER[:5]))


def test_a_traced_function_is_never_a_constant():
    q = aq.quantize(OTHER, "int4-row")
    traced = torch.jit.trace(lambda x: aq.fake_quantize(x, "int4-g8"), X)
    assert_equal(traced(OTHER), aq.fake_quantize(OTHER, "int4-g8"))
    assert_equal(torch.jit.trace(lambda x: x + q.dequantize(), X)(OTHER), OTHER + q.dequantize())
    for function in (lambda x: aq.quantize(x, "int8").dequantize(), lambda x: aq.matmul(x, q)):
        with pytest.raises(aq.BackendError, match="as a constant"):
            torch.jit.trace(function, X)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_of_rounded_activations_is_refused(dynamo, tmp_path):
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    error = torch.onnx.OnnxExporterError if dynamo else aq.BackendError
    with pytest.raises(error, match=r"use aq\.export_model"):
        torch.onnx.export(w8a8(), (X,), tmp_path / "model.onnx", dynamo=dynamo)
    assert not list(tmp_path.iterdir())


def test_the_older_onnx_exporter_stores_packed_weights_decoded(tmp_path):
    runtime, path = pytest.importorskip("onnxruntime"), tmp_path / "model.onnx"
    model = aq.quantize_model(nn.Sequential(nn.Embedding(9, 16), *layers()), "int4-g8", include="0")
    torch.onnx.export(model, (torch.tensor([1, 2]),), path, dynamo=False, input_names=["tokens"])
    tokens = torch.tensor([8, 3])
    (found,) = runtime.InferenceSession(path).run(None, {"tokens": tokens.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(tokens))
