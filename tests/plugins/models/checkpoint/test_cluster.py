"""Shards spread over real local clusters."""

import os
import signal
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster

import anyquant as aq
from lora_files import write_adapter
from samples import contents, model_tensors, weights, write_model

pytestmark = [pytest.mark.needs("dask"), pytest.mark.versions]

# The shards are so small that q, k and v, which share a scale, lie in different ones.
OPTIONS = {"scheme": "nvfp4", "method": "minmax", "shard_size": 3000}


@pytest.fixture(scope="module")
def client():
    sizes = {"n_workers": 2, "threads_per_worker": 1}
    with (
        LocalCluster(**sizes, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def alone(model, tmp_path):
    return aq.quantize_checkpoint(model, tmp_path / "alone", **OPTIONS)


def test_the_command_starts_its_own_workers(model, alone, tmp_path):
    flags = "--scheme nvfp4 --method minmax --shard-size 3kB --workers 2"
    line = [sys.executable, "-m", "anyquant", "quantize", "model", "out", *flags.split()]
    result = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert all(line.startswith(("Quantizing", "Compiling")) for line in result.stderr.splitlines())
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


def test_workers_merge_the_same_adapter(client, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (write_adapter(tmp_path / "lora", use_dora=True) / "tokenizer.json").write_text("{}")
    aq.quantize_checkpoint("model", "alone", adapter="lora", **OPTIONS)
    address = client.scheduler.address
    aq.quantize_checkpoint("model", "out", adapter="lora", scheduler=address, **OPTIONS)
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


def test_a_worker_killed_while_writing_changes_no_byte(client, model, alone, tmp_path):
    def die_once(mark):
        from anyquant.storage.spans import SpanWriter

        append = SpanWriter.append

        def half_done(self, arrays):
            if len(arrays) > 1 and not mark.exists():
                mark.touch()
                append(self, [np.ones_like(array) for array in arrays])
                self._file.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            append(self, arrays)

        SpanWriter.append = half_done

    client.run(die_once, tmp_path / "killed")
    address = client.scheduler.address
    report = aq.quantize_checkpoint(model, tmp_path / "out", **OPTIONS, scheduler=address)
    assert (tmp_path / "killed").exists()
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")
    assert report.layers == alone.layers
    loaded = aq.load(tmp_path / "out")
    scales = {
        float(loaded[f"model.layers.0.self_attn.{x}_proj.weight"].params.scale_params.scale)
        for x in "qkv"
    }
    assert len(scales) == 1


def test_a_worker_s_error_comes_back_typed(client, tmp_path):
    tensors = model_tensors()
    tensors["model.layers.1.mlp.down_proj.weight"][1, 2] = np.inf
    model = write_model(tmp_path / "bad", tensors)
    with pytest.raises(aq.NonFiniteError, match=r"down_proj.*\(1, 2\)"):
        aq.quantize_checkpoint(
            model, tmp_path / "out", **OPTIONS, scheduler=client.scheduler.address
        )
    assert not (tmp_path / "out").exists()


def test_an_observer_gathers_only_statistics(client, monkeypatch):
    x = weights((64, 8))
    expected = aq.observer("minmax", "int8-ch1").update(x).params().scale
    monkeypatch.setattr("anyquant.observers.chunks.Blocks", None)  # nothing is measured here
    with client.as_current(), dask.config.set(scheduler=client):
        observer = aq.observer("minmax", "int8-ch1").update(da.from_array(x, (5, 3)))
    np.testing.assert_array_equal(observer.params().scale, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers"),
        ({"workers": 2, "scheduler": "tcp://127.0.0.1:1"}, "--scheduler for a running"),
        ({"workers": 2, "calibration": "self"}, "a cluster cannot share"),
        ({"scheduler": "pigeon://127.0.0.1"}, "cannot reach the scheduler"),
    ],
)
def test_a_cluster_that_cannot_serve_is_refused(model, tmp_path, options, message):
    with pytest.raises(aq.AnyquantError, match=message):
        aq.quantize_checkpoint(model, tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == [model]
