"""A list of schemes writes each file as it would be alone, from one pass of the float model."""

import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

import anyquant as aq
import gguf_models
from anyquant_plugins.models.checkpoint.output.workspace import Workspace
from anyquant_plugins.models.frameworks.torch.stages import TorchStage
from damage import command

pytestmark = pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers")

NAMES = ["Q4_K_M", "q8_0", "Q2_K"]
FILES = ["out-Q4_K_M.gguf", "out-Q8_0.gguf", "out-Q2_K.gguf"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return gguf_models.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def data(text):
    return {"calibration": text, "samples": 3, "seq_len": 32}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def check_as_alone(source, out, names, **options):
    together = aq.quantize_checkpoint(source, out, names, **options)
    for name, report in zip(names, together.outputs, strict=True):
        alone = aq.quantize_checkpoint(source, out, name, force=True, **options)
        assert Path(report.output).read_bytes() == out.read_bytes(), name
        assert vars(report) == vars(alone) | {"output": report.output}
    return together


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"gradients": True, "row_groups": 2}),
        ("llama", {"method": ["rotate", "gptq", "tuned"], "steps": 2}),
        ("gpt2", {"method": "awq"}),
        ("mixtral", {}),
    ],
)
def test_each_calibrated_file_is_the_one_that_is_made_alone(kind, options, tmp_path, out, data):
    source = gguf_models.write_model(tmp_path / "model", kind)
    report = check_as_alone(source, out, ["Q4_K_M", "q8_0"], **data, **options)
    assert report.outputs[0].loss > report.outputs[1].loss > 0


def test_each_file_without_data_is_the_one_that_is_made_alone(wide_model, out):
    report = check_as_alone(wide_model, out, ("IQ3_XXS", "q4_0", "fp16"))
    assert report.table.splitlines()[0] == "| File | Type | Size | Bits per weight |"
    assert report.table.splitlines()[-1].startswith("| out-F16.gguf | F16 |")


def test_the_float_model_runs_no_more_often_than_for_one_file(model, out, data, monkeypatch):
    from anyquant_plugins.models.frameworks.torch.sensitivity import Gradients
    from anyquant_plugins.models.libraries.transformers.causal import CausalModel

    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *x: calls.update([name]) or original(*x))

    for method in [(TorchStage, "record"), (Gradients, "at_outputs"), (CausalModel, "generate")]:
        count(*method)
    count(CausalModel, "log_probability_runs")
    data["calibration"] = "self"
    aq.quantize_checkpoint(model, out, NAMES[0], **data)
    alone, calls = calls.copy(), Counter()
    aq.quantize_checkpoint(model, out, NAMES, **data)
    assert len(alone) == 4
    # Each sample that is kept aside goes through the source once, and through each of the files.
    assert calls == {**alone, "log_probability_runs": alone["log_probability_runs"] // 2 * 4}


def test_the_command_prints_a_table_of_the_files(model, out, text):
    flags = "--scheme", "Q8_0, Q4_K_M", "--calibration", text, "--samples", 2, "--seq-len", 32
    plan = command("quantize", model, out, *flags, "--dry-run").stdout
    assert "| out-Q8_0.gguf | Q8_0 |" in plan
    assert not files_in(out.parent)
    printed = command("quantize", model, out, *flags).stdout
    summary = json.loads(command("quantize", model, out, *flags, "--force", "--json").stdout)
    assert printed.endswith(f"\n\n{summary['table']}")
    _, _, *rows = (line.strip("| ").split(" | ") for line in summary["table"].splitlines())
    for (name, _, size, _, loss, _), own in zip(rows, summary["outputs"][::-1], strict=True):
        assert size == f"{out.with_name(name).stat().st_size / 1000:.1f} kB"
        assert float(loss) == pytest.approx(own["loss"], rel=0.01)


@pytest.mark.llama_cpp
def test_every_file_is_verified(model, out):
    printed = command("quantize", model, out, "--scheme", "Q8_0,Q5_K_M", "--verify", "--json")
    checked = [own["verification"] for own in json.loads(printed.stdout)["outputs"]]
    assert [(own["output"][-9:], own["status"]) for own in checked] == [
        ("Q8_0.gguf", "passed"),
        ("_K_M.gguf", "passed"),
    ]


@pytest.mark.parametrize(
    ("schemes", "options", "message"),
    [
        ([], {}, "is empty"),
        (["Q4_K_M", " q4_k_m"], {}, "Q4_K_M twice"),
        (["Q4_K_M", "Q4_K_XL"], {}, "(?i)Q4_K_XL"),
        (["Q4_K_M", "int4-g64"], {}, "GGUF cannot hold int4-g64"),
        (["Q4_K_M", aq.Recipe("q8_0")], {}, "names, not a Recipe"),
        (NAMES, {"size": "1MB"}, "budget"),
        (NAMES, {"max_loss": 0.1}, "budget"),
        (["int4-g64", "int8-row"], {"output": "folder"}, "is for GGUF"),
    ],
)
def test_a_bad_list_is_refused_before_the_source_is_opened(schemes, options, message, out):
    with pytest.raises((aq.OptionError, aq.SchemeError), match=message):
        aq.quantize_checkpoint(out.parent / "absent", **{"output": out, **options}, scheme=schemes)


def test_no_file_is_written_if_the_last_exists_or_they_do_not_all_fit(model, out, monkeypatch):
    out.with_name(FILES[-1]).write_text("mine")
    with pytest.raises(aq.OutputExistsError, match=FILES[-1]):
        aq.quantize_checkpoint(model, out, NAMES)
    plans = aq.quantize_checkpoint(model, out, NAMES, dry_run=True).outputs
    assert [len(plan.problems) for plan in plans] == [0, 0, 1]
    room = SimpleNamespace(free=max(plan.output_bytes for plan in plans) + 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: room)
    with pytest.raises(aq.FileAccessError, match="more bytes"):
        aq.quantize_checkpoint(model, out, NAMES, force=True)
    assert files_in(out.parent) == {FILES[-1]: b"mine"}


def stop_before_the_last_file(monkeypatch, *arguments, **options):
    publish = Workspace.publish

    def stopping(workspace):
        if workspace.output.path.name == FILES[-1]:
            raise KeyboardInterrupt
        return publish(workspace)

    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "publish", stopping)
        with pytest.raises(KeyboardInterrupt):
            aq.quantize_checkpoint(*arguments, NAMES, **options)


@pytest.mark.parametrize("has_data", [False, True])
def test_an_interrupted_run_keeps_its_files_and_resumes(has_data, model, out, data, monkeypatch):
    def halfway(name, done, total):
        if 2 * done > total:
            raise KeyboardInterrupt

    options = data if has_data else {}
    expected = aq.quantize_checkpoint(model, out, NAMES, **options)
    files, out = files_in(out.parent), out.parent / "again" / out.name
    with pytest.raises(KeyboardInterrupt):
        aq.quantize_checkpoint(model, out, NAMES, progress=halfway, **options)
    stop_before_the_last_file(monkeypatch, model, out, **options)
    written = out.with_name(FILES[0]).stat()
    out.with_name(FILES[1]).unlink()
    report = aq.quantize_checkpoint(model, out, NAMES, **options)
    assert out.with_name(FILES[0]).stat().st_mtime_ns == written.st_mtime_ns
    assert files_in(out.parent) == files
    assert (report.table, report.layers) == (expected.table, expected.layers)
    assert "had finished" in report.notices[-1]


def test_resuming_does_not_replace_a_file_that_changed_meanwhile(model, out, monkeypatch):
    stop_before_the_last_file(monkeypatch, model, out)
    out.with_name(FILES[0]).write_text("mine")
    with pytest.raises(aq.OutputExistsError, match=FILES[0]):
        aq.quantize_checkpoint(model, out, NAMES)
    assert out.with_name(FILES[0]).read_text() == "mine"
    assert len(aq.quantize_checkpoint(model, out, NAMES, force=True).outputs) == 3
    assert sorted(files_in(out.parent)) == sorted(FILES)
