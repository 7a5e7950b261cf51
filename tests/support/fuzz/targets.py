"""One target for each parser. It returns after checking its result, or raises AnyquantError."""

import json
import math
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import safetensors
from safetensors.numpy import save as to_safetensors

import anyquant as aq
from anyquant.storage.tensor_header import read_header, write_header
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from anyquant_plugins.models.checkpoint.sources.source import roles_of
from anyquant_plugins.models.cli.summaries import contents
from anyquant_plugins.models.data.corpus import read_corpus
from anyquant_plugins.models.libraries.transformers.conventions import TransformersConventions
from fuzz.choices import TEXTS, Choices
from fuzz.onnx_models import onnx_model
from fuzz.other_formats import other_tool
from samples import UNNAMED_SCHEMES, assert_same_bits, assert_same_tensor, weights, write_model

X = weights((2, 32))
SCHEMES = ["int8", "uint3-g7", "fp8-asym-2x5", "int4-ch0", "bf16", "mxfp4", "nvfp4", "q4_0"]
SCHEMES += UNNAMED_SCHEMES
KINDS = ["int", "float", "power", "codebook", "scheme", "registered", "name", "plugin", "preset"]
KINDS += ["ieee", "fn", "fnuz", "finite", "q4_k", "q8_0", "nvfp4", "nf4", "float16", "float64"]
OBSERVERS = ["minmax", "moving_average", "percentile", "mse", "entropy", "cosine"]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"]
ARRAYS = {
    "a": X[:, :3].copy(),
    "b": np.array(7),
    "c": np.zeros((0, 3), np.float16),
    "d": np.arange(5, dtype=np.uint8),
}


def split(raw):
    end = 8 + int.from_bytes(raw[:8], "little")
    return json.loads(raw[8:end]), raw[end:]


def joined(header, body=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def safetensors_header(choose, folder):
    header, body = split(to_safetensors(ARRAYS, {"format": "pt"}))
    words = ["F32", "BF16", "BOOL", "U64", "F8_E4M3", "F4", "__metadata__", "shape", "a"]
    raw = choose.damaged(joined(choose.encoded(header, words), body))
    (folder / "x.safetensors").write_bytes(raw)
    loaded = aq.load(folder / "x.safetensors")
    header, body = split(raw)
    header.pop("__metadata__", None)
    # Without the fields that neither reader uses, about whose syntax they may differ.
    used = {
        name: {key: entry[key] for key in ("dtype", "shape", "data_offsets")}
        for name, entry in header.items()
    }
    theirs = dict(safetensors.deserialize(joined(used, body)))
    assert {name: (list(x.shape), x.tobytes()) for name, x in loaded.items()} == {
        name: (each["shape"], each["data"]) for name, each in theirs.items()
    }


@cache
def saved_tensor(scheme):
    with tempfile.TemporaryDirectory() as folder:
        aq.save(Path(folder, "x"), {"w": aq.quantize(X, scheme)})
        return Path(folder, "x").read_bytes()


def tensor_metadata(choose, folder):
    header, body = split(saved_tensor(choose.pick(SCHEMES)))
    record = choose.encoded(json.loads(header["__metadata__"]["anyquant"]), KINDS)
    header["__metadata__"]["anyquant"] = record.decode(errors="replace")
    (folder / "x.safetensors").write_bytes(joined(header, body))
    listed = contents(open_checkpoint(folder / "x.safetensors"))
    assert sum(tensor["bytes"] for tensor in listed["tensors"]) == len(body)
    loaded = aq.load(folder / "x.safetensors")
    aq.save(folder / "again.safetensors", loaded)
    again = aq.load(folder / "again.safetensors")
    for name, q in loaded.items():
        if isinstance(q, aq.QuantizedTensor):
            assert_same_tensor(again[name], q)
            assert (q.dequantize().shape, q.codes.shape) == (q.shape, q.shape)


def changed_state(choose, state, words):
    state = dict(state)
    name = choose.pick([name for name in state if name.endswith("header")])
    state[name] = np.frombuffer(choose.encoded(json.loads(bytes(state[name])), words), np.uint8)
    for _ in range(choose.pick([0, 0, 1, 2])):
        name = choose.pick(sorted(state))
        x = np.array(state[name])
        if choose.below(2) and x.size and not name.endswith("header"):
            odd = [np.nan, np.inf, -3e38, 3e38] if x.dtype.kind == "f" else [2**31 - 1, 255]
            x.flat[choose.below(x.size)] = np.array(choose.pick([0, -1, *odd])).astype(x.dtype)
        else:
            other = choose.pick([np.float16, np.float64, np.int32, np.int64, np.uint8, bool])
            ones = np.ones(x.shape, other)
            x = choose.pick([x[None], x.reshape(-1), x.reshape(-1)[:0], ones, x.T])
        state[name] = x
    if choose.rarely():
        del state[choose.pick(sorted(state))]
    return state


@cache
def observed(name, scheme):
    return aq.observer(name, scheme).update(X).state_dict()


def observer_state(choose, folder):
    state = observed(choose.pick(OBSERVERS), choose.pick(["int8", "uint4-ch0", "fp8-g16"]))
    words = [*KINDS, *OBSERVERS, "saturate", "signed_extreme", "scale_rule", "self"]
    aq.save(folder / "x.safetensors", changed_state(choose, state, words))
    observer = aq.load_observer(folder / "x.safetensors")
    for _ in range(2):
        assert np.isfinite(observer.params().scale).all(), observer
        observer.update(X)


def fp8_state(choose, folder):
    config = aq.FP8Config(scaling=choose.pick(["per_tensor", "per_channel", "per_token"]))
    first, second = aq.FP8Quantizer(config), aq.FP8Quantizer(config)
    first.quantize(X)
    second.load_state_dict(changed_state(choose, first.state_dict(), KINDS))
    assert all(min(counts) >= 0 for counts in second.get_stats() or ())
    for _ in range(2):
        assert np.isfinite(second.quantize(X).dequantize()).all()
    first.load_state_dict(second.state_dict())


def calibration_state(choose, folder):
    config = aq.QuantizationConfig(calibration_method=choose.pick(["minmax", "percentile"]))
    first, second = aq.ModelQuantizer(config), aq.ModelQuantizer(config)
    with first.calibration():
        first.calibrate("a", X)
        first.calibrate("b", 2 * X)
    aq.save(folder / "x.safetensors", changed_state(choose, first.state_dict(), [*KINDS, "a"]))
    second.load(folder / "x.safetensors")
    for name, summary in second.get_stats_summary().items():
        assert summary.min_val <= summary.max_val
        assert math.isfinite(summary.mean + summary.std + summary.dynamic_range)
        assert np.isfinite(second.quantize_tensor(X, name).scale).all()
    assert second.estimate_memory_savings(1).compression_ratio > 1


def model_header(choose, folder):
    record = json.loads(write_header(aq.get_scheme(choose.pick(SCHEMES)), X.shape))
    scheme, shape = read_header(choose.encoded(record, KINDS))
    assert read_header(write_header(scheme, shape)) == (scheme, shape)
    assert str(scheme)


def index(choose, folder):
    model = folder / "model"
    model.mkdir(exist_ok=True)
    (folder / "outside.safetensors").write_bytes(to_safetensors({"a": X, "b": X}))
    for name in "ab":
        (model / f"{name}.safetensors").write_bytes(to_safetensors({name: ARRAYS[name]}))
    steps = ["/", "..", "../", "./", "\\", "model/", "C:", "~", f"{folder}/", *TEXTS]
    places = {
        name: choose.text(steps, 3) + choose.pick([name, name.upper(), "outside"]) + ".safetensors"
        if choose.below(3)
        else f"{name}.safetensors"
        for name in "ab"
    }
    text = choose.encoded({"metadata": {"total_size": 1}, "weight_map": places}, ["a", "b"])
    (model / "model.safetensors.index.json").write_bytes(text)
    loaded = aq.load(model)
    assert loaded.keys() >= json.loads(text)["weight_map"].keys()
    for name, array in loaded.items():
        assert_same_bits(array, ARRAYS[name])


@cache
def model_files(scheme, activations):
    tensors = {"embed.weight": X, "layers.0.q_proj.weight": X, "lm_head.weight": X}
    with tempfile.TemporaryDirectory() as name:
        folder = write_model(Path(name, "m"), tensors, vocab_size=2, text_config={"vocab_size": 2})
        if scheme:
            aq.quantize_checkpoint(
                folder, Path(name, "q"), scheme, method="minmax", activations=activations
            )
            folder = Path(name, "q")
        return (folder / "config.json").read_text(), (folder / "model.safetensors").read_bytes()


def config(choose, folder):
    schemes = [None, "int4-g16", "int3-asym-row", "int8", "fp8-2x8", "mxfp4", "nvfp4"]
    runs = [("int8-row", "int8-row"), *((scheme, None) for scheme in schemes)]
    text, tensors = model_files(*choose.pick(runs))
    words = ["int", "float", "tensor", "channel", "group", "block", "Linear", "Embedding", "dtype"]
    words += [f"{kind}-quantized" for kind in ("pack", "int", "float", "naive", "mxfp4-pack")]
    words += ["re:(", "re:.*", "re:a{99999999999}", "re:" + "(" * 999, "kv_cache_scheme"]
    (folder / "config.json").write_bytes(choose.encoded(json.loads(text), words))
    (folder / "model.safetensors").write_bytes(tensors)
    checkpoint = open_checkpoint(folder)
    TransformersConventions().tied_head(checkpoint.tensors, roles_of(checkpoint), checkpoint.config)
    json.dumps([contents(checkpoint), checkpoint.config], indent=2)
    for name, info in checkpoint.tensors.items():
        value = checkpoint.read(name)
        assert (value.dequantize() if info.scheme else value).shape == info.shape


def name_of_a_scheme(choose):
    heads = ["int4", "UINT8", "fp8", "e8m0", "nf4", "bf16", "mxfp4", "q4_k", "int", "int17", ""]
    parts = ["-asym", "-row", "-g", "-ch", "-", "x", "0", "1", "32", "9" * 18, "٣", "İ", *TEXTS]
    usual = ["", "-g16", "-asym-row", "-ch-1", "-2x8"]
    return choose.pick(heads) + (choose.text(parts, 4) if choose.below(2) else choose.pick(usual))


def scheme_name(choose, folder):
    scheme = aq.get_scheme(name_of_a_scheme(choose))
    assert aq.get_scheme(str(scheme).partition(" (")[0]).element == scheme.element
    assert "(" in str(scheme) or aq.get_scheme(str(scheme)) == scheme
    assert aq.quantize(X, scheme).dequantize().shape == X.shape


def saved_text(choose, path, text):
    text = text.replace("\n", choose.pick(["\n", "\r\n", "\r"]))
    path.write_bytes(choose.damaged(text.encode(choose.pick(ENCODINGS), "replace")))
    return path


def recipe(choose, folder):
    parts = ["mlp", "up", "*", ".", "0", "re:", "re:.*", "(", "[", "]", "!", "-", "\\", "(?i)"]
    parts += ["{99999999999}", "(" * 999, "(?a)(?u)", "[[", *TEXTS]
    odd = [
        "1",
        "true",
        "[]",
        "{}",
        "{a.b = 1}",
        "1979-05-27",
        "[" * 999,
        "9" * 5000,
        "0x" + "f" * 5000,
    ]

    def value():
        usual = choose.pick(["int8-row", "Keep", name_of_a_scheme(choose)])
        return choose.pick(odd) if choose.rarely() else json.dumps(usual)

    lines = [f"{choose.pick(['scheme', 'SCHEME'])} = {value()}", "[rules]"]
    for _ in range(choose.below(4)):
        key = choose.pick(["mlp", "up", "0.*"]) if choose.below(2) else choose.text(parts, 4)
        lines.append(f"{key if choose.rarely() else json.dumps(key)} = {value()}")
    if choose.rarely():
        stray = ["[[rules]]", "[Rules]", "[rules.a]", "[" + "a." * 999 + "a]", "rules = 1"]
        lines.insert(choose.below(len(lines) + 1), choose.pick(stray))
    loaded = aq.Recipe.load(saved_text(choose, folder / "r.toml", "\n".join(lines)))
    chosen = loaded.assign(["0.mlp.up", "1.mlp.down"], ["head"])
    assert set(chosen.values()) <= {loaded.scheme, *loaded.rules.values()} - {None}


def corpus(choose, folder):
    chat = [{"role": "user", "content": [{"text": "a"}, "b"]}, {"from": "gpt", "value": "é"}]
    records = ["a", {"text": "b"}, {"messages": chat}, chat, {"prompt": chat, "completion": chat}]
    records += [{"instruction": "a", "input": "b", "output": "c"}]
    words = ["text", "Messages", "role", "content", "tool_calls", "from", "value", "prompt"]
    chosen = [choose.pick(records) for _ in range(1 + choose.below(3))]
    changed = choose.changed(chosen, words)
    as_lines = isinstance(changed, list) and choose.below(2)
    text = "\n".join(map(json.dumps, changed)) if as_lines else json.dumps(changed, indent=1)
    path = folder / choose.pick(["c.jsonl", "c.JSON", "c.txt"])
    documents = list(read_corpus(saved_text(choose, path, text)).documents)
    assert documents
    for document in documents:
        messages = [] if isinstance(document, str) else document
        texts = [each[key] for each in messages for key in ("role", "content")] or [document]
        "".join(texts).encode()  # a tokenizer takes only whole characters


TARGETS = {
    target.__name__: target
    for target in (
        safetensors_header,
        tensor_metadata,
        observer_state,
        fp8_state,
        calibration_state,
        model_header,
        index,
        config,
        scheme_name,
        recipe,
        corpus,
        onnx_model,
        other_tool,
    )
}


def is_accepted(target, data, folder):
    """Any other outcome raises. The reference backend compiles nothing for each new scheme."""
    try:
        # A file's own scales may be huge, so that its values rightly overflow.
        with aq.use_backend("reference"), np.errstate(all="ignore"):
            TARGETS[target](Choices(data), folder)
    except aq.AnyquantError as error:
        assert str(error)  # noqa: PT017
        return False
    return True
