"""How adapters are found, streamed and refused. tests/llm compares the merge with peft's."""

import shutil
import subprocess
import sys

import numpy as np
import pytest

import anyquant as aq
from anyquant.dispatch.threads import use_threads
from anyquant_plugins.models.checkpoint.sources.opening import open_checkpoint
from lora_files import lora_tensors, write_adapter
from samples import contents, model_tensors, weights, write_model
from work import peak_bytes

OPTIONS = {"scheme": "int8-row", "method": "minmax", "shard_size": 10_000}
Q_PROJ = "model.layers.0.self_attn.q_proj"
A, B = (f"base_model.model.{Q_PROJ}.lora_{part}.weight" for part in "AB")


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def adapter(model):
    return write_adapter(model.with_name("lora"), base_model_name_or_path=str(model))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_every_way_of_giving_an_adapter_writes_the_merged_model(model, adapter, out, tmp_path):
    aq.quantize_checkpoint(model, out, adapter=adapter, **OPTIONS)
    name, factors = f"{Q_PROJ}.weight", lora_tensors()
    expected = model_tensors()[name].astype(np.float32) + factors[B] @ factors[A] / 2
    np.testing.assert_allclose(aq.load(out)[name].dequantize("float32"), expected, atol=0.06)

    aq.quantize_checkpoint(adapter, tmp_path / "as-source", **OPTIONS)
    shutil.copytree(adapter, model, dirs_exist_ok=True)
    report = aq.quantize_checkpoint(model, tmp_path / "beside", **OPTIONS)
    assert contents(out) == contents(tmp_path / "as-source") == contents(tmp_path / "beside")
    assert "adapter_config.json" not in contents(out)
    assert any("merged into" in each for each in report.notices)


def test_weights_that_may_include_the_adapter_beside_them_are_refused(model, out):
    write_adapter(model, base_model_name_or_path="us/original")
    with pytest.raises(aq.CheckpointError, match="holds a model and an adapter; if the model's"):
        aq.quantize_checkpoint(model, out, **OPTIONS)
    notices = aq.quantize_checkpoint(model, out, adapter=model, **OPTIONS).notices
    assert any("merged into" in notice for notice in notices)


def test_load_reads_a_folders_own_tensors(model, adapter):
    assert aq.load(adapter).keys() == lora_tensors().keys()
    shutil.copytree(adapter, model, dirs_exist_ok=True)
    np.testing.assert_equal(aq.load(model), model_tensors())


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_is_left_out_with_a_notice(model, adapter, out, tmp_path, name):
    aq.quantize_checkpoint(model, tmp_path / "plain", **OPTIONS)
    shutil.move(adapter / name, model)
    report = aq.quantize_checkpoint(model, out, **OPTIONS)
    assert contents(out) == contents(tmp_path / "plain")
    assert any(each.startswith(f"Left out {name} of") for each in report.notices)
    with pytest.raises(aq.SourceNotFoundError, match="not an adapter's folder, which holds"):
        aq.quantize_checkpoint(adapter, tmp_path / "other")


def test_a_quantized_base_is_merged_only_on_request(model, adapter, out, tmp_path):
    aq.quantize_checkpoint(model, out, **OPTIONS)
    assert f"{Q_PROJ}.weight" in open_checkpoint(out, adapter=adapter).decoded
    shutil.copytree(adapter, out, dirs_exist_ok=True)
    with pytest.warns(aq.AnyquantWarning, match="without merging, since the model is already"):
        aq.dequantize_checkpoint(out, tmp_path / "floats")
    assert not list((tmp_path / "floats").glob("adapter*"))


def test_a_missing_base_is_named(adapter, model, out):
    with pytest.raises(aq.CheckpointError, match="is itself an adapter"):
        open_checkpoint(adapter, adapter=adapter)
    shutil.rmtree(model)
    with pytest.raises(aq.SourceNotFoundError, match=r"base model of the adapter .* is missing"):
        aq.quantize_checkpoint(adapter, out)
    with pytest.raises(aq.CheckpointError, match="names no base model"):
        aq.quantize_checkpoint(write_adapter(adapter), out)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"peft_type": None}, {}, "has no peft_type"),
        ({"a_later_option": True}, {}, "'a_later_option' is not merged"),
        ({"r": 0}, {}, "r holds 0, which is not a positive integer"),
        ({"lora_alpha": "16"}, {}, "lora_alpha holds '16'"),
        ({"use_rslora": "false"}, {}, "use_rslora is 'false'"),
        ({"rank_pattern": {"(": 2}}, {}, "rank_pattern has an invalid pattern"),
        ({"r": 8}, {}, "has rank 4, and its config says 8"),
        ({"use_dora": True}, {}, "use_dora does not agree"),
        ({}, {A: None}, "lacks one of the two LoRA factors"),
        ({}, {A: np.ones((4, 65), "f")}, r"do not fit the base's weight of shape \(64, 64\)"),
        ({}, {"base_model.model.fc.lora_A.weight": np.ones((4, 4), "f")}, "no tensor for its fc"),
        ({}, {"base_model.model.model.norm.weight": np.ones(3, "f")}, r"has shape \(3,\), and"),
        ({}, {A: np.full((4, 64), np.inf, "f")}, "NaN or infinite in bfloat16 once the adapter"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(model, adapter, out, config, tensors, message):
    tensors = {key: x for key, x in (lora_tensors() | tensors).items() if x is not None}
    write_adapter(adapter, tensors=tensors, **config)
    with pytest.raises(aq.AnyquantError, match=message):
        aq.quantize_checkpoint(model, out, adapter=adapter)
    assert not out.exists()


def test_the_output_stays_out_of_the_adapters_folder(model, adapter):
    with pytest.raises(aq.OptionError, match="overlaps the source"):
        aq.quantize_checkpoint(model, adapter, adapter=adapter, force=True)


@pytest.mark.parametrize("change", ["nothing", "config", "weights", "dropped"])
def test_a_run_resumes_only_with_the_same_adapter(model, adapter, out, tmp_path, change):
    def halfway(name, done, total):
        if 2 * done > total:
            raise KeyboardInterrupt

    (adapter / "tokenizer.json").write_text("{}")
    with pytest.raises(KeyboardInterrupt):
        aq.quantize_checkpoint(model, out, adapter=adapter, **OPTIONS, progress=halfway)
    if change == "nothing":
        report = aq.quantize_checkpoint(model, out, adapter=adapter, **OPTIONS)
        assert any("interrupted run had written" in each for each in report.notices)
        aq.quantize_checkpoint(adapter, tmp_path / "whole", **OPTIONS)
        assert contents(out) == contents(tmp_path / "whole")
        return
    if change != "dropped":
        next(adapter.glob("*config.json" if change == "config" else "*.safetensors")).touch()
    with pytest.raises(aq.OutputExistsError, match="differs in: source file of the adapter"):
        aq.quantize_checkpoint(
            model, out, adapter=None if change == "dropped" else adapter, **OPTIONS
        )


@pytest.mark.parametrize("use_dora", [False, True])
def test_pieces_and_threads_change_no_byte(tmp_path, use_dora):
    model = write_model(tmp_path / "model", {"fc.weight": weights((3000, 1024))})
    adapter = write_adapter(tmp_path / "lora", {"fc": (3000, 1024)}, use_dora=use_dora)
    whole = open_checkpoint(model, adapter=adapter).read("fc.weight")
    rows = open_checkpoint(model, adapter=adapter).read_rows("fc.weight", range(1001, 1030))
    np.testing.assert_array_equal(rows, whole[1001:1030])
    for threads in (1, 3):
        with use_threads(threads):
            aq.quantize_checkpoint(model, tmp_path / str(threads), adapter=adapter, **OPTIONS)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")


def test_a_few_rows_never_need_the_whole_tensor(tmp_path):
    weight = np.ones((2**14, 1024), np.float32)
    model = write_model(tmp_path / "model", {"fc.weight": weight})
    adapter = write_adapter(tmp_path / "lora", {"fc": weight.shape}, use_dora=True)

    def read():
        open_checkpoint(model, adapter=adapter).read_rows("fc.weight", range(32))

    read()
    assert peak_bytes(read) < weight.nbytes / 2


def test_merging_needs_neither_torch_nor_peft(adapter, out):
    script = "import sys; sys.modules.update(torch=None, transformers=None, peft=None)\n"
    script += "import anyquant; anyquant.quantize_checkpoint(*sys.argv[1:], method='minmax')"
    subprocess.run([sys.executable, "-c", script, adapter, out], check=True)
    assert aq.load(out).keys() == model_tensors().keys()
