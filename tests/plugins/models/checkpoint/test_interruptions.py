"""Crashes, full disks and second runs lose nothing; a dry run says what would happen."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from safetensors import SafetensorError, safe_open

import anyquant as aq
from anyquant.storage.safetensors import SafetensorsFile
from anyquant.storage.spans import SpanWriter
from samples import contents, model_tensors, write_model

OPTIONS = {"scheme": "int4-g32", "method": "minmax", "shard_size": 10_000}
# The command, which signals itself at a chosen call of some function.
SIGNALLED = """
import os, pkgutil, signal, sys
from anyquant_plugins.models.cli import main
# A shell starts background jobs with SIGINT ignored, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
owner, name, calls, number = *sys.argv[1].split("/"), int(sys.argv[2]), int(sys.argv[3])
owner = pkgutil.resolve_name(owner)
original = getattr(owner, name)
def counted(*arguments):
    global calls
    if not (calls := calls - 1):
        os.kill(os.getpid(), number)
    return original(*arguments)
setattr(owner, name, counted)
del sys.argv[1:4]
main()
"""


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def undisturbed(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed") / "out"
    report = aq.quantize_checkpoint(model, folder, **OPTIONS)
    return SimpleNamespace(files=contents(folder), layers=report.layers)


def interrupt(model, out, **options):
    def halfway(name, done, total):
        if 2 * done > total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        aq.quantize_checkpoint(model, out, **OPTIONS | options, progress=halfway)


def signalled(model, out, function, calls, number):
    line = ["quantize", model, out, "--scheme", "int4-g32", "--method", "minmax"]
    script = [sys.executable, "-c", SIGNALLED, function, str(calls), str(number.value)]
    return subprocess.run([*script, *line, "--shard-size", "10kB"], capture_output=True, text=True)


def resume(model, out, undisturbed, **options):
    steps = []
    report = aq.quantize_checkpoint(
        model, out, **OPTIONS | options, progress=lambda name, *_: steps.append(name)
    )
    assert undisturbed.files.items() <= contents(out).items()
    assert report.layers == undisturbed.layers
    assert len(steps) < len(model_tensors())
    assert any("interrupted run had written" in notice for notice in report.notices)
    assert sorted(path.name for path in out.parent.iterdir()) == ["model", "out"]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_same_command_goes_on_after_a_signal(model, out, undisturbed, number):
    before = contents(model)
    result = signalled(model, out, "anyquant.storage.spans:SpanWriter/append", 10, number)
    assert result.returncode == (130 if number == signal.SIGINT else -number)
    assert "Traceback" not in result.stderr
    assert contents(model) == before
    assert not out.exists()
    left = [path for path in (out.parent / ".out.partial").rglob("*") if path.is_file()]
    assert not any(path.name == "config.json" for path in left)
    for path in left:
        with pytest.raises(SafetensorError):
            safe_open(path, "np")
    resume(model, out, undisturbed)


def test_a_full_disk_is_named_and_the_run_goes_on(model, out, undisturbed, monkeypatch):
    append, calls = SpanWriter.append, iter(range(100))

    def filling(self, arrays):
        append(self, arrays)
        if next(calls) == 9:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(SpanWriter, "append", filling)
        with pytest.raises(
            aq.FileAccessError, match=r"No space left.*repeat the command to resume"
        ):
            aq.quantize_checkpoint(model, out, **OPTIONS)
    assert not out.exists()
    resume(model, out, undisturbed)


def test_a_journal_cut_short_or_a_lost_file_only_costs_work(model, out, undisturbed):
    interrupt(model, out)
    first, second, *_ = sorted(out.parent.glob(".out.partial/*/*.done"), key=os.path.getmtime)
    first.write_bytes(first.read_bytes()[:-5])
    second.with_suffix(".data").unlink()
    resume(model, out, undisturbed)


def test_a_single_file_resumes_within_itself(model, tmp_path):
    options = {"format": "anyquant", "shard_size": 5 * 10**9}
    aq.quantize_checkpoint(model, tmp_path / "a.safetensors", **OPTIONS | options)
    interrupt(model, tmp_path / "b.safetensors", **options)
    report = aq.quantize_checkpoint(model, tmp_path / "b.safetensors", **OPTIONS | options)
    assert "interrupted run had written" in report.notices[0]
    assert contents(tmp_path / "a.safetensors") == contents(tmp_path / "b.safetensors")


@pytest.mark.parametrize(
    "change", [{"scheme": "int4-asym-g32"}, {"method": "mse"}, {"ignore": "q_proj"}]
)
def test_changed_options_are_noticed(model, out, tmp_path, change):
    interrupt(model, out)
    with pytest.raises(aq.OutputExistsError, match=f"differs in: option {next(iter(change))};"):
        aq.quantize_checkpoint(model, out, **OPTIONS | change)
    aq.quantize_checkpoint(model, out, **OPTIONS | change, force=True)
    aq.quantize_checkpoint(model, tmp_path / "fresh", **OPTIONS | change)
    assert contents(out) == contents(tmp_path / "fresh")


def overwrite_a_value(model):
    path = model / "model.safetensors"
    times = path.stat()
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\0\0")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def test_a_changed_source_is_noticed(model, out):
    interrupt(model, out)
    overwrite_a_value(model)
    with pytest.raises(aq.OutputExistsError, match=r"differs in: source file model\.safetensors"):
        aq.quantize_checkpoint(model, out, **OPTIONS)


def test_a_source_that_changes_during_the_run_is_noticed(model, out):
    with pytest.raises(aq.CheckpointError, match="changed while it was read"):
        aq.quantize_checkpoint(model, out, progress=lambda *_: overwrite_a_value(model))
    assert list(out.parent.iterdir()) == [model]


def test_a_log_in_the_source_s_folder_is_no_change(model, out):
    aq.quantize_checkpoint(
        model, out, progress=lambda name, *_: (model / "log.txt").write_text(name)
    )
    assert aq.load(out).keys() == model_tensors().keys()


def test_a_second_run_on_one_output_is_refused(model, out, undisturbed):
    refused = []

    def second_run(name, done, total):
        if not done:
            line = [sys.executable, "-m", "anyquant", "quantize", model, out, "--force"]
            refused.append(subprocess.run(line, capture_output=True, text=True).stderr)
            refused.extend(aq.quantize_checkpoint(model, out, dry_run=True).problems)

    aq.quantize_checkpoint(model, out, **OPTIONS, progress=second_run)
    assert ["another run is writing" in text for text in refused] == [True, True]
    assert contents(out) == undisturbed.files


def test_free_space_is_checked_first(model, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(aq.FileAccessError, match="its disk has 1,000 free"):
        aq.quantize_checkpoint(model, tmp_path / "new" / "out", progress=pytest.fail)
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("format", ["compressed-tensors", "anyquant"])
def test_a_dry_run_reads_no_tensor_and_knows_the_size(tmp_path, out, monkeypatch, format):
    tensors = model_tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    model = write_model(tmp_path / "m", tensors, tie_word_embeddings=True)
    with monkeypatch.context() as patch:
        patch.setattr(SafetensorsFile, "read", pytest.fail)
        plan = aq.quantize_checkpoint(model, out, **OPTIONS, format=format, dry_run=True)
    assert (plan.problems, list(tmp_path.iterdir())) == ((), [model])
    real = aq.quantize_checkpoint(model, out, **OPTIONS, format=format)
    assert plan.output_bytes == sum(path.stat().st_size for path in out.glob("*.safetensors"))
    assert [(x.name, x.scheme) for x in plan.layers] == [(x.name, x.scheme) for x in real.layers]


def test_a_dry_run_lists_every_problem(model, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    out.mkdir()
    (out / "file").touch()
    problems = aq.quantize_checkpoint(
        model, out, "int4-g48", ignore=["nothing", "neither"], include="model.norm", dry_run=True
    ).problems
    causes = ["--force", "'nothing'", "'neither'", "cannot be quantized", "whole groups", "0 free"]
    assert [cause in text for cause, text in zip(causes, problems, strict=True)] == [True] * 6
    assert problems[4].count("_proj") == 10
