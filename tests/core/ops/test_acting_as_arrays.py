"""A quantized tensor acts as an array. NumPy, on the decoded values, says what is right."""

import pickle
import tracemalloc
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import pytest

import anyquant as aq
from anyquant.ops import products
from anyquant_plugins.ggml import to_bytes
from samples import (
    ML_DTYPES,
    PRESETS,
    UNNAMED_SCHEMES,
    assert_same_bits,
    assert_same_tensor,
    pick,
    weights,
)

GGUF = ["q8_0", "q4_0", "q5_0", "q4_1", "q5_1", "iq4_nl", "q4_k", "q5_k", "q6_k"]
NAMED = [
    *["int8", "int3", "int4-row", "uint5-g16", "int3-asym-g32", "int4-ch0", "uint7-ch-1"],
    *["fp8-4x32", "fp6_e2m3-g8", "uint16-row", "bf16", *PRESETS, *GGUF],
]
SCHEMES = pytest.mark.parametrize("scheme", [*NAMED, *UNNAMED_SCHEMES], ids=str)
at = np.s_


def quantized(xp, shape, scheme, seed=0):
    """A tensor in the library under test, and its values. NumPy does the slow quantizing."""
    with aq.use_backend("numpy"):
        q = aq.quantize(weights(shape, seed=seed), scheme)
        values = q.dequantize()
    return q._map(xp), values


def decoded(xp, value):
    return xp.numpy(value.dequantize() if isinstance(value, aq.QuantizedTensor) else value)


def on_host(xp, q):
    return q._map(xp.numpy)


@SCHEMES
def test_whole_blocks_keep_their_codes_and_scheme(xp, scheme):
    q, values = quantized(xp, (12, 512), scheme)
    for key in (at[4:8], at[:, 256:]):
        part = q[key]
        assert part.scheme == q.scheme
        assert_same_bits(np.asarray(part), values[key])
        assert_same_bits(xp.numpy(part.codes), xp.numpy(q.codes)[key])


@pytest.mark.parametrize("scheme", ["int3-asym-g32", "uint5-row", "mxfp6", "nf4", *GGUF])
def test_rows_are_stored_as_if_quantized_alone(xp, scheme):
    q, _ = quantized(xp, (6, 256), scheme)
    alone = aq.quantize(weights((6, 256))[[4, 1]], scheme, backend="numpy")
    assert_same_tensor(on_host(xp, q[[4, 1]]), alone)
    if scheme in GGUF:
        assert_same_bits(xp.numpy(to_bytes(q[2:5])), xp.numpy(to_bytes(q))[2:5])


@pytest.mark.parametrize(
    ("scheme", "key", "result"),
    [
        ("int4-g32", at[::-2], "int4-g32"),
        ("int4-g32", at[3], "int4-g32"),
        ("int4-g32", at[:, 32:70], "int4-g32"),
        ("int4-g32", at[:, ::-1], "int4-g32"),
        ("int4-g32", at[[[1, 2], [0, 0]], None], "int4-g32"),
        ("int4-row", at[:, 5:9], "int4-row"),
        ("int8-ch0", at[2], "int8-row"),
        ("int8-ch0", at[None], "int8-row"),
        ("fp8-4x32", at[5], "fp8_e4m3-4x32"),
        ("fp8-4x32", at[:, 7], "fp8_e4m3-g4"),
        ("q4_k", at[1, 256:], "q4_k"),
        ("nvfp4", at[2:2], "nvfp4"),
        ("int4-g32", at[:, 16:64], None),
        ("int4-g32", at[:, ::2], None),
        ("int4-row", at[:, 3], None),
        ("int8", at[1, 2], None),
        ("fp8-4x32", at[2:6], None),
        ("q4_k", at[:, 32:], None),
        ("int4-g32", at[[0, 5], [9, 300]], None),
    ],
    ids=str,
)
def test_an_index_gives_codes_or_floats(xp, scheme, key, result):
    if xp.lazy and key == at[[0, 5], [9, 300]]:
        pytest.skip("Dask cannot pair two index arrays")
    q, values = quantized(xp, (8, 512), scheme)
    part = q[key]
    assert (str(part.scheme) if isinstance(part, aq.QuantizedTensor) else None) == result
    assert_same_bits(decoded(xp, part), values[key])


def random_key(rng, shape, most_arrays):
    key = []
    for length in shape[: rng.integers(len(shape) + 1)]:
        ends = [None, 0, 8, 16, 32, *rng.integers(-length - 2, length + 2, 3).tolist()]
        run = slice(pick(rng, ends), pick(rng, ends), pick(rng, [None, None, 1, 2, -1, -3, 99]))
        choices = [run, run, slice(None), int(rng.integers(-length, length))]
        if most_arrays:
            choices += [rng.integers(-length, length, pick(rng, [(1,), (3,), (2, 3)]))]
        key.append(pick(rng, choices))
        most_arrays -= isinstance(key[-1], np.ndarray)
        if rng.random() < 0.1:
            key.append(None)
    return tuple(key)


@SCHEMES
def test_any_index_agrees_with_numpy(scheme):
    rng = np.random.default_rng(0)
    for shape in [(67,), (9, 33), (40, 288), (3, 5, 35), (2, 8, 64)]:
        q = aq.quantize(weights(shape), scheme)
        values = q.dequantize()
        masks = [values > 1, rng.random(shape[0]) < 0.5, (..., rng.random(shape[-1]) < 0.2)]
        for key in [*masks, [], (..., None), *(random_key(rng, shape, 2) for _ in range(25))]:
            part = q[key]
            assert_same_bits(part, values[key])
            if isinstance(part, aq.QuantizedTensor):  # It must be a tensor like any other.
                again = aq.QuantizedTensor.from_codes(part.codes, part.scheme, part.params)
                assert_same_bits(part.data, again.data)
                assert part.nbytes == again.nbytes


@pytest.mark.parametrize("scheme", ["int3-g16", "uint16-row", "nvfp4"])
@pytest.mark.parametrize("shape", [(67,), (50, 33), (3, 5, 32)], ids=str)
def test_the_library_s_own_arrays_are_indices(xp, scheme, shape):
    q, values = quantized(xp, shape, scheme)
    rows = np.int32([2, -1, 0])
    for key in (rows, np.arange(shape[0]) % 3 == 1):
        assert_same_bits(decoded(xp, q[xp(key)]), values[key])
    assert_same_bits(decoded(xp, q[..., 29:3:-5]), values[..., 29:3:-5])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (4, "index 4 is outside axis 0"),
        (at[:, [0, -9]], "index -9 is outside axis 1"),
        (at[0, 0, 0], "too many"),
        (at[..., ...], "one ellipsis"),
        (at[::0], "cannot slice"),
        (1.0, "not float"),
        ("scale", "not str"),
        (True, "not bool"),
        ([True, False], "mask of shape"),
        (at[[0, 1], [0, 1, 2]], "shape mismatch"),
    ],
    ids=str,
)
def test_a_bad_index_is_named(key, message):
    with pytest.raises(IndexError, match=message) as caught:
        aq.quantize(weights((4, 8)), "int4-row")[key]
    assert isinstance(caught.value, aq.AnyquantError)


@pytest.mark.parametrize("scheme", ["int4-g32", "int3-row", "fp8-128x128", "nvfp4", "q4_k"])
@pytest.mark.parametrize("width", [512, 511])
def test_a_few_rows_take_memory_for_those_rows_only(scheme, width):
    q, keys = aq.quantize(weights((4096, width)), scheme), (at[700:703], at[[9, 4000]], at[5, 3:9])
    for key in keys:
        q[key]  # The kernels are loaded first.
    tracemalloc.start()
    try:
        for key in keys:
            q[key]
        assert tracemalloc.get_traced_memory()[1] < q.nbytes / 4
    finally:
        tracemalloc.stop()


@SCHEMES
def test_a_transpose_has_the_same_values(xp, scheme):
    q, values = quantized(xp, (5, 288), scheme)
    assert (q.T.shape, q.T.nbytes) == ((288, 5), q.nbytes)
    assert_same_bits(xp.numpy(q.T.dequantize()), values.T)
    assert_same_bits(decoded(xp, q.T[256:]), values.T[256:])
    assert q.T.T is q


@pytest.mark.parametrize("scheme", ["int3-g16", "int8-ch0", "nvfp4", "q4_k"])
def test_results_can_be_stored(tmp_path, scheme):
    q = aq.quantize(weights((6, 512)), scheme)
    results = {
        "t": q.T,
        "row": q[1],
        "joined": aq.concat([q, aq.quantize(weights((2, 512), seed=1), scheme)]),
    }
    aq.save(tmp_path / "q.safetensors", results)
    for copies in (aq.load(tmp_path / "q.safetensors"), pickle.loads(pickle.dumps(results))):
        for name, result in results.items():
            assert_same_tensor(copies[name], result)
    assert_same_bits(copies["t"].T, q.dequantize())


@pytest.mark.parametrize("scheme", ["int4-g32", "int3-asym-row", "fp8-4x32", "nvfp4", "q4_k"])
@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 40), (40, 64)), ((40,), (40, 64)), ((2, 3, 64), (64,)), ((2, 1, 3, 40), (4, 40, 5))],
    ids=str,
)
@pytest.mark.parametrize("side", ["array @ q", "q @ array", "q @ q"])
def test_products_on_either_side(xp, monkeypatch, scheme, left, right, side):
    monkeypatch.setattr(products, "_PANEL", 1500)
    (p, a), (q, b) = quantized(xp, left, scheme), quantized(xp, right, scheme, seed=1)
    if side == "array @ q" and not xp.defers:
        pytest.skip("this library's @ raises on an operand of another type")
    product = (xp(a) if side == "array @ q" else p) @ (xp(b) if side == "q @ array" else q)
    assert xp.numpy(product).dtype == np.float32
    np.testing.assert_allclose(xp.numpy(product), a.astype(np.float64) @ b, atol=1e-4, rtol=0)


def test_a_linear_layer_s_product_leaves_the_codes_in_place(xp):
    if not xp.defers:
        pytest.skip("this library's @ raises on an operand of another type")
    (q, _), x = quantized(xp, (8, 64), "int4-g32"), xp(weights((3, 64)))
    view = q.T
    assert_same_bits(xp.numpy(x @ view), xp.numpy(aq.matmul(x, q)))
    assert "data" not in vars(view)


def test_products_check_their_operands():
    q = aq.quantize(weights((4, 8)), "int8")
    assert (weights((2, 4), np.float16) @ q).dtype == (q @ weights(8, np.float16)).dtype == "f2"
    assert (weights((2, 0)) @ q[:0]).tolist() == [[0] * 8] * 2
    with pytest.raises(aq.ShapeError, match=r"\(2, 8\) and \(4, 8\)"):
        weights((2, 8)) @ q
    with pytest.raises(aq.ShapeError, match="do not broadcast"):
        weights((2, 1, 4)) @ aq.concat([q[None]] * 3)
    with pytest.raises(aq.DTypeError, match="int64"):
        np.ones((2, 4), np.int64) @ q
    with pytest.raises(TypeError, match="unsupported operand"):
        q @ 2


@SCHEMES
@pytest.mark.parametrize("axis", [0, -1])
def test_concat_undoes_slicing(xp, scheme, axis):
    q, _ = quantized(xp, (9, 544), scheme)
    pieces = [q[:4], q[4:4], q[4:]] if axis == 0 else [q[:, :256], q[:, 256:]]
    assert_same_tensor(on_host(xp, aq.concat(pieces, axis)), on_host(xp, q))


@SCHEMES
@pytest.mark.parametrize(
    ("first", "second", "axis"), [((4, 35), (3, 35), 0), ((3, 256), (3, 291), 1)], ids=str
)
def test_concat_keeps_the_values_of_unrelated_tensors(xp, scheme, first, second, axis):
    (q, a), (r, b) = quantized(xp, first, scheme), quantized(xp, second, scheme, seed=1)
    assert_same_bits(decoded(xp, aq.concat([q, r], axis)), np.concatenate([a, b], axis))


def test_concat_gives_differing_scales_smaller_blocks():
    def joined(scheme, axis):
        tensors = [aq.quantize(weights((2, 32), seed=seed), scheme) for seed in (0, 1)]
        return str(aq.concat(tensors, axis).scheme)

    assert joined("int8", 0) == "int8-row"
    assert joined("int8", 1) == "int8-ch1"
    assert joined("int8-row", 1) == "int8-g32"
    assert joined("nvfp4", 0) == "fp4_e2m1-g16 (fp8_e4m3-row scale)"


def test_concat_refuses_to_round_again():
    q, k = (aq.quantize(weights((2, 96)), scheme) for scheme in ("int4-g64", "q4_k"))
    half = aq.quantize(weights((2, 96), np.float16), "int4-g64")
    for tensors, axis, error, message in [
        ([q, q], 1, aq.ShapeError, r"blocks of 64 .* lengths \[96, 96\]; dequantize"),
        ([k, k], 1, aq.ShapeError, "the scales of q4_k"),
        ([q, k], 0, aq.SchemeError, "int4-g64 and q4_k"),
        ([q, half], 0, aq.DTypeError, "float32 and float16"),
        ([q, q[:, :64]], 0, aq.ShapeError, "cannot join shapes"),
        ([q, q], 2, aq.ShapeError, "no axis 2"),
        ([q, q.dequantize()], 0, aq.DTypeError, "got ndarray"),
        (q, 0, aq.DTypeError, "a list"),
        ([], 0, aq.OptionError, "no tensors"),
    ]:
        with pytest.raises(error, match=message):
            aq.concat(tensors, axis)


def test_numpy_sees_the_values(xp):
    q, values = quantized(xp, (3, 40), "int4-g16")
    assert_same_bits(np.asarray(q), values)
    assert (len(q), q.ndim, np.shape(q)) == (3, 2, (3, 40))
    assert_same_bits(np.stack([decoded(xp, row) for row in q]), values)


def test_numpy_s_dtype_and_copy_arguments():
    q = aq.quantize(weights((3, 40), ml_dtypes.bfloat16), "int8")
    assert_same_bits(np.asarray(q), q.dequantize())
    assert_same_bits(np.asarray(q, np.float32), q.dequantize("float32"))  # It skips bfloat16.
    assert_same_bits(np.abs(q), np.abs(q.dequantize()))
    with pytest.raises(ValueError, match="copy=False"):
        np.asarray(q, copy=False)


def test_it_is_still_no_sequence_and_no_input():
    empty, scalar = (aq.quantize(weights(shape), "int8") for shape in [(0, 4), ()])
    assert (empty or None) is empty
    assert (scalar or None) is scalar
    assert not isinstance(empty, Sequence)
    assert len({empty, scalar, empty}) == 2
    assert float(np.asarray(scalar)) == scalar[()] == scalar.dequantize()
    for call in (len, list):
        with pytest.raises(TypeError, match="no length"):
            call(scalar)
    for call in (aq.quantize, aq.fake_quantize):
        with pytest.raises(aq.DTypeError, match=r"QuantizedTensor; convert it with its dequantize"):
            call(scalar, "int4")
    with pytest.raises(aq.ShapeError, match="for matrices"):
        _ = scalar[None, None, None].T


@pytest.mark.parametrize("name", ["int8", "uint8", "float16", "float8_e4m3fn", "float8_e5m2"])
def test_a_library_s_dtype_names_a_format(xp, name):
    x, dtype = xp(weights((4, 8))), xp.dtype(name)
    assert aq.quantize(x, dtype).scheme == aq.get_scheme(name)
    assert_same_bits(xp.numpy(aq.fake_quantize(x, dtype)), xp.numpy(aq.fake_quantize(x, name)))
    assert_same_bits(xp.numpy(aq.encode(x, dtype)), xp.numpy(aq.encode(x, name)))
    assert aq.Quantizer.quantize_tensor(x, aq.QuantizationConfig(dtype)).scheme.element == (
        aq.get_format(name)
    )


def test_scalar_types_name_formats_too():
    for name, dtype in {**ML_DTYPES, "int4": ml_dtypes.int4, "int16": np.int16}.items():
        assert aq.get_scheme(dtype) == aq.get_scheme(np.dtype(dtype)) == aq.get_scheme(name)
    with pytest.raises(aq.SchemeError, match="unknown scheme 'float32'"):
        aq.get_scheme(np.float32)


@pytest.mark.parametrize("name", [name for name in ML_DTYPES if name[2:].startswith(("8", "16"))])
def test_native_codes_go_in_and_come_out(xp, name):
    dtype = xp.dtype(np.dtype(ML_DTYPES[name]).name)
    scheme, x = name if "16" in name else f"{name}-row", weights((4, 8))
    q = aq.quantize(xp(x), scheme)
    native = q.native_codes
    assert native.dtype == dtype
    expected = (x if q.scale is None else x / xp.numpy(q.scale)).astype(ML_DTYPES[name])
    assert_same_bits(xp.numpy(aq.decode(native, dtype)), expected.astype(np.float32))
    again = aq.QuantizedTensor.from_codes(native, scheme, q.params)
    assert_same_tensor(on_host(xp, again), on_host(xp, q))


def test_native_codes_must_be_those_of_the_format():
    with pytest.raises(aq.DTypeError, match="integers or float8_e4m3fn, not float8_e5m2"):
        aq.decode(np.ones(2, ml_dtypes.float8_e5m2), "fp8_e4m3")
    with pytest.raises(aq.DTypeError, match="no 8- or 16-bit dtype stands for nf4"):
        _ = aq.quantize(weights(64), "nf4").native_codes
    q = aq.quantize(weights(64), "int4")
    assert_same_bits(q.native_codes, q.codes)


def test_a_device_alone_keeps_the_library(xp):
    q, values = quantized(xp, (3, 32), "nvfp4")
    assert type(q.to(q.device).data) is type(q.data)
    if not hasattr(xp, "strict"):  # Its devices have no names.
        assert "cuda" not in str(q.to("cpu").device).lower()
        assert type(q.to("cpu").data) is (np.ndarray if xp.owner == "cupy" else type(q.data))
        assert_same_bits(q.to("cpu"), values)
        with pytest.raises(aq.BackendError, match="cuda:99"):
            q.to("cuda:99")
    with pytest.raises(aq.BackendError, match="did you mean 'numpy'"):
        q.to("nunpy")
    with pytest.raises(aq.DTypeError, match="dequantize"):
        q.to(xp.dtype("float32"))
