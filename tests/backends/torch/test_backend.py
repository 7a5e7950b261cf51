import threading

import numpy as np
import pytest
import torch

import anyquant as aq
from anyquant_backends.kernels.cpu import parallel
from samples import assert_same_tensor, weights, write_model

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]


def tensor(shape, dtype=torch.float32):
    return torch.from_numpy(weights(shape)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_cpu_tensors_use_the_tuned_kernels(dtype):
    x = torch.nn.Parameter(tensor((6, 40), dtype))
    assert aq.which_kernels(x, "int4-g8") == "torch-cpu"
    assert aq.which_kernels(x, "int4-g8", backend="reference") == "reference"
    for view in (x, x.T, x[::2, 1:], x[:1].expand(3, 40)):
        q = aq.quantize(view, "int4-g8")
        assert_same_tensor(q, aq.quantize(view, "int4-g8", backend="reference"))
        assert (q.dequantize().dtype, q.dequantize().requires_grad) == (dtype, False)


def test_cpu_memory_is_shared_not_copied():
    x, seen = tensor((4, 8), torch.bfloat16), []
    aq.quantize(x, "int8", backend="numpy", method=lambda b: seen.append(b.values) or aq.Params(1))
    assert seen[0].ctypes.data == x.data_ptr()
    q = aq.quantize(x, "int4-row")
    assert q.to("numpy").to("torch").data.data_ptr() == q.data.data_ptr()


def test_torch_s_thread_count_is_respected(monkeypatch, threads):
    counts, run, before = [], parallel.run, torch.get_num_threads()
    monkeypatch.setattr(parallel, "run", lambda *a: counts.append(a[2]) or run(*a))
    threads(5)
    try:
        torch.set_num_threads(3)
        aq.quantize(tensor((1024, 1024)), "int8-row")
    finally:
        torch.set_num_threads(before)
    assert (counts, aq.get_num_threads()) == ([3], 5)


@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_fp8_codes_are_torch_s_own(name):
    x, dtype = tensor((8, 64)), getattr(torch, f"float8_{name}")
    q = aq.quantize(x, f"float8_{name}-row")
    assert torch.equal(q.codes.view(dtype).float() * q.scale, q.dequantize())
    assert torch.equal(q.codes, (x / q.scale).to(dtype).view(torch.uint8))


@pytest.mark.parametrize("method", ["minmax", "mse", "percentile"])
def test_the_reference_runs_on_the_meta_device(method):
    x = torch.empty(6, 64, device="meta", dtype=torch.bfloat16)
    q = aq.quantize(x, "uint4-g16", method=method)
    assert (aq.which_kernels(x, "uint4-g16"), q.nbytes) == ("reference", 192 + 96 + 12)
    restored = q.dequantize()
    assert (restored.device.type, restored.shape, restored.dtype) == ("meta", x.shape, x.dtype)


def test_an_explicit_backend_moves_the_data_for_this_thread_alone(monkeypatch):
    x, kinds = weights(4), []

    def note():
        kinds.append(type(aq.fake_quantize(x, "int8")))

    with aq.use_backend("torch"):
        note()
        other = threading.Thread(target=note)
        other.start()
        other.join()
    monkeypatch.setenv("ANYQUANT_BACKEND", "torch")
    note()
    with aq.use_backend("numpy"):
        note()
    assert kinds == [torch.Tensor, np.ndarray, torch.Tensor, np.ndarray]


def test_a_missing_device_or_an_unfit_tensor_is_named(tmp_path):
    with pytest.raises(aq.BackendError, match=r"'cuda:99'.* has cpu"):
        aq.quantize(weights(4), "int8").to("torch", device="cuda:99")
    with pytest.raises(aq.DTypeError, match="to_dense"):
        aq.quantize(tensor((2, 2)).to_sparse(), "int8")
    for device in ("cuda:99", "meta"):
        with pytest.raises(aq.BackendError, match=device):
            aq.quantize_checkpoint("no/source", tmp_path / "out", backend="torch", device=device)


def test_a_checkpoint_has_the_same_bytes_on_either_backend(tmp_path):
    source = write_model(tmp_path / "source")
    for backend in ("numpy", "torch"):
        out, options = tmp_path / backend, {"backend": backend, "device": "cpu"}
        aq.quantize_checkpoint(source, out, "int4-asym-g32", **options)
        aq.dequantize_checkpoint(out, out.with_suffix(".safetensors"), **options)
    for name in ("{}/model.safetensors", "{}.safetensors"):
        ours, theirs = (tmp_path / name.format(backend) for backend in ("numpy", "torch"))
        assert ours.read_bytes() == theirs.read_bytes()
    loaded = aq.load(tmp_path / "numpy", backend="torch")
    assert loaded["lm_head.weight"].dtype == torch.bfloat16


def packed(item):
    return aq.quantize(item, "int4-g32").data


def test_data_loader_workers_give_the_same_bits():
    items = [tensor((520, 512)) * factor for factor in (1, 2, -3, 4)]
    expected = [packed(item) for item in items]
    loader = torch.utils.data.DataLoader(
        items, None, num_workers=2, collate_fn=packed, multiprocessing_context="fork"
    )
    assert all(torch.equal(*pair) for pair in zip(loader, expected, strict=True))
