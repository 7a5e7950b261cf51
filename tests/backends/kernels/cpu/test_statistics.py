"""Observers against exact answers, and their kernels against the definition."""

import tracemalloc

import numpy as np
import pytest

import anyquant as aq
from paths import FIXTURES
from samples import assert_same_bits, assert_same_tensor, random_array, weights


def sample(kind, shape):
    rng = np.random.default_rng(1)
    normal = rng.standard_normal(shape)
    return {
        "normal": normal,
        "heavy-tailed": rng.standard_t(3, shape),
        "one-sided": np.exp(normal),
        "sparse": normal * (rng.random(shape) < 0.03),
    }[kind].astype(np.float32)


KINDS = ["normal", "heavy-tailed", "one-sided", "sparse"]


def streamed(name, scheme, x, **options):
    observer = aq.observer(name, scheme, **options)
    for batch in np.array_split(x, 5):
        observer.update(batch)
    return observer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("percentile", [99, 99.9, 99.99])
@pytest.mark.parametrize(("suffix", "bound"), [("", 2**-9), ("-ch1", 2**-6)])
def test_a_streaming_percentile_is_within_half_a_bin(kind, percentile, suffix, bound):
    x, axis = sample(kind, (30_001, 4)), 0 if suffix else None

    def exact(values):
        return np.percentile(values, percentile, axis=axis, method="inverted_cdf")

    span = np.maximum(exact(x), 0) + np.maximum(exact(-x), 0)
    for scheme, expected in (("int8", exact(np.abs(x)) / 127), ("uint8", span / 255)):
        scale = streamed("percentile", scheme + suffix, x, percentile=percentile).params().scale
        np.testing.assert_allclose(scale.ravel(), expected, rtol=bound)


def least_error(x, bits, asymmetric):
    """Brute force, in NumPy alone."""
    low, high = min(x.min(), 0), max(x.max(), 0)

    def error(scale, lowest):
        return np.mean((np.clip(np.rint(x / scale), lowest, lowest + 2**bits - 1) * scale - x) ** 2)

    if not asymmetric:
        widest = max(-low, high) / (2 ** (bits - 1) - 1)
        return min(error(widest * f, -(2 ** (bits - 1))) for f in np.geomspace(0.02, 1.1, 300))
    scales = (high - low) / (2**bits - 1) * np.geomspace(0.02 if bits == 4 else 0.4, 1.05, 60)
    zeros = range(16) if bits == 4 else round(-low / scales[-1]) + np.arange(-30, 36, 4)
    return min(error(scale, -zero) for scale in scales for zero in zeros if zero >= 0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetry", ["", "-asym"])
def test_streaming_mse_is_within_two_percent_of_brute_force(kind, bits, symmetry):
    x = sample(kind, (600_000 if kind == "sparse" else 40_000, 1))
    nonzero = x[x != 0]
    best = least_error(nonzero, bits, symmetry) * nonzero.size / x.size
    for scheme in (f"int{bits}{symmetry}", f"int{bits}{symmetry}-ch1"):
        q = aq.quantize(x, scheme, params=streamed("mse", scheme, x).params())
        assert aq.error(x, q).mse <= 1.02 * best


@pytest.mark.parametrize("scheme", ["int3", "uint4", "fp4"])
def test_cosine_finds_the_smallest_angle(scheme):
    x = sample("heavy-tailed", 50_000)
    rivals = [aq.observer(name, scheme) for name in ("minmax", "mse", "percentile")]
    others = [aq.quantize(x, scheme, method=rival) for rival in rivals]
    best = max(aq.error(x, q).cosine for q in others)
    for options in ({"method": "cosine"}, {"params": streamed("cosine", scheme, x).params()}):
        assert 1 - aq.error(x, aq.quantize(x, scheme, **options)).cosine <= 1.005 * (1 - best)


def textbook_divergence(x, scale):
    """KL on 16 even bins per int4 level, with the clipped values in the outermost bins."""
    edges = np.linspace(-8.5, 7.5, 16 * 16 + 1) * scale
    inside = np.histogram(x, edges)[0].astype(float)
    q = np.repeat(inside.reshape(16, 16).mean(axis=1), 16) + 1e-3
    p = np.histogram(np.clip(x, edges[0], edges[-1]), edges)[0]
    return np.sum(p[p > 0] * np.log(p[p > 0] / q[p > 0])) / x.size


@pytest.mark.parametrize("kind", ["normal", "heavy-tailed"])
def test_entropy_is_near_the_least_textbook_divergence(kind):
    x = sample(kind, 400_000)
    best = min(textbook_divergence(x, scale) for scale in np.geomspace(0.1, 10, 60))
    scale = float(streamed("entropy", "int4", x).params().scale)
    assert textbook_divergence(x, scale) <= 1.1 * best


@pytest.mark.parametrize("seed", range(6))
def test_histograms_and_selection_match_the_definition(seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        x = random_array(rng, np.float32).copy()
        x.flat[rng.integers(x.size, size=3)] = rng.choice([np.nan, np.inf, -np.inf, -0.0, 1], 3)
        scheme = rng.choice(["int8", "uint8"]) + rng.choice(["", "-ch0", "-ch-1", "-20x50"])
        options = {"nonfinite": "saturate", "percentile": rng.choice([30, 90, 99.5])}
        results = []
        for backend in ("numpy", "reference"):
            with aq.use_backend(backend):
                state = aq.observer("percentile", scheme, **options).update(x).state_dict()
                results.append((state, aq.quantize(x, scheme, method="percentile", **options)))
        (state, q), (expected_state, expected) = results
        assert_same_tensor(q, expected)
        for name, array in expected_state.items():
            np.testing.assert_array_equal(state[name], array)


@pytest.mark.parametrize("scheme", ["int8", "uint8", "uint8-ch0"])
def test_long_blocks_match_the_definition(threads, scheme):
    x = np.maximum(weights((2, 600_000)), -1) * (weights((2, 600_000), seed=1) > 0)
    x[0, :2] = np.nan, -np.inf
    threads(3)
    options = {"nonfinite": "saturate", "percentile": 99.5}
    whole = aq.observer("percentile", scheme, **options).update(x).state_dict()
    parts = aq.observer("percentile", scheme, **options)
    for part in np.array_split(x, 40, axis=1):
        parts.update(part)
    for name, array in parts.state_dict().items():
        np.testing.assert_array_equal(whole[name], array)
    options["method"] = "percentile"
    expected = aq.quantize(x, scheme, backend="reference", **options)
    assert_same_tensor(aq.quantize(x, scheme, **options), expected)


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e4m3fnuz", "fp4"])
@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(
    "blocks",
    [{}, {"scaling": "per_channel", "channel_dim": 1}, {"scaling": "block", "block_size": (7, 50)}],
    ids=["tensor", "column", "tile"],
)
def test_the_delayed_cast_matches_the_definition(threads, format, stochastic, blocks):
    threads(3)
    rounding = {"stochastic_rounding": True, "seed": 1} if stochastic else {}
    config = aq.FP8Config(format, nonfinite="saturate", **blocks, **rounding)
    ours, theirs = aq.FP8Quantizer(config), aq.FP8Quantizer(config)
    x = weights((1001 if format == "e4m3" else 31, 301)) ** 7
    dirty = x.copy()
    dirty[0, :3] = np.nan, np.inf, -np.inf
    for batch in (x, x * 2, dirty, x / 64):
        with aq.use_backend("reference"):
            expected = theirs.quantize(batch)
        assert_same_tensor(ours.quantize(batch), expected)
        assert ours.get_stats() == theirs.get_stats()
    assert np.sum(ours.get_stats(), axis=0).min() > 0


def test_memory_is_fixed_and_at_most_16_kb_a_channel():
    observer, batch = aq.observer("percentile", "int8-ch1"), weights((64, 64))

    def peak(batches):
        tracemalloc.start()
        for _ in range(batches):
            observer.update(batch)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    observer.update(batch).update(batch)
    assert peak(300) <= 1.1 * peak(10)
    assert observer.nbytes <= 64 * 16_000


def test_options_are_checked():
    for percentile in (-1, 100.5, float("nan"), "99"):
        with pytest.raises(aq.OptionError, match=r"percentile must be in \[0, 100\]"):
            aq.observer("percentile", "int8", percentile=percentile)
    with pytest.raises(aq.OptionError, match="did you mean 'percentile'"):
        aq.observer("percentile", "int8", percentil=99)
    with pytest.raises(aq.OptionError, match="did you mean 'entropy'"):
        aq.quantize(weights(3), "int8", method="entropi")
    with pytest.raises(aq.SchemeError, match="nothing to observe"):
        aq.observer("minmax", "fp16")
    with pytest.raises(aq.CalibrationError, match="do not fit"):
        aq.observer("minmax", "int8").update(weights((2, 2))).params("int8-ch0")


def test_a_damaged_or_foreign_state_is_refused():
    observer = aq.observer("mse", "int8-ch0").update(weights((2, 9)))
    state, before = observer.state_dict(), observer.params().scale
    newer = np.frombuffer(state["header"].tobytes().replace(b'"version": 1', b'"version": 9'), "u1")
    for change, error, message in [
        ({"counts": state["counts"][:1]}, aq.FileFormatError, "'counts'"),
        ({"header": newer}, aq.FileFormatError, "upgrade"),
        (aq.FP8Quantizer().state_dict(), aq.FileFormatError, "FP8 state, not observer"),
        (
            aq.observer("cosine", "int8-ch0").update(weights((2, 9))).state_dict(),
            aq.CalibrationError,
            "cosine",
        ),
    ]:
        with pytest.raises(error, match=message):
            observer.load_state_dict(state | change)
    assert_same_bits(observer.params().scale, before)


def test_states_of_version_1_open():
    observer = aq.load_observer(FIXTURES / "observer-v1.safetensors")
    assert (observer.name, observer.options, observer.samples) == (
        "percentile",
        {"percentile": 75},
        4,
    )
    assert observer.params().scale.item() == pytest.approx(3 / 127, rel=2**-6)

    fp8 = aq.FP8Quantizer()
    fp8.load_state_dict(aq.load(FIXTURES / "fp8-v1.safetensors"))
    assert (fp8.get_stats(), fp8.quantize(np.float32([1])).scale) == ([(1, 0)], 2)

    model = aq.ModelQuantizer()
    model.load(FIXTURES / "calibration-v1.safetensors")
    assert model.get_stats_summary()["fc"].mean == 63.5
    assert model.quantize_tensor(np.float32([1]), "fc").scale == 1
