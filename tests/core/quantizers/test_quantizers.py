"""ModelQuantizer, PostTrainingQuantization, Quantizer and TensorQuantizer."""

import numpy as np
import pytest

import anyquant as aq
from anyquant import QuantizationConfig as Config
from anyquant.extend import device_of
from samples import assert_same_tensor, weights


def calibrated(xp, config, **layers):
    quantizer = aq.ModelQuantizer(config)
    with quantizer.calibration():
        for name, batches in layers.items():
            for batch in batches:
                quantizer.calibrate(name, xp(batch))
    return quantizer


def every_way(xp, x, symmetric, per_channel=False):
    """``x`` through int8 and back, by each quantizer."""
    config = Config(symmetric=symmetric, per_channel=per_channel)
    mode = "int8_symmetric" if symmetric else "int8_asymmetric"
    clipping = aq.TensorQuantizer(aq.QuantizerConfig(mode, per_channel, 0, 100))
    scheme = "dynamic" if per_channel else "symmetric" if symmetric else "asymmetric"
    codes, params = aq.PostTrainingQuantization(scheme, "int8", "minmax").quantize_tensor(xp(x))
    results = [
        calibrated(xp, config, fc=[x]).quantize_tensor(xp(x), "fc").dequantize(),
        aq.Quantizer.dequantize_tensor(aq.Quantizer.quantize_tensor(xp(x), config)),
        clipping.dequantize(clipping.quantize(xp(x))),
        params.dequantize(codes),
    ]
    return map(xp.numpy, results)


@pytest.mark.parametrize(("low", "high"), [(10, 11), (0, 1)])
def test_asymmetric_values_come_back_within_half_a_step(xp, low, high):
    x = np.linspace(low, high, 100, dtype=np.float32)
    for decoded in every_way(xp, x, symmetric=False):
        assert np.abs(decoded - x).max() <= high / 255 / 2 * 1.0001


def test_negative_values_stay_negative(xp):
    for decoded in every_way(xp, np.float32([[-1, 0.5], [-1, 2]]), True, per_channel=True):
        np.testing.assert_allclose(decoded[:, 0], -1, atol=0.01)
    codes, params = aq.PostTrainingQuantization("symmetric", "uint8").quantize_tensor(
        xp([-1, 0, 1])
    )
    assert (xp.list(codes), int(params.zero_point)) == ([1, 128, 255], 128)
    assert (params.qmin, params.qmax, xp.list(params.dequantize(codes))) == (0, 255, [-1, 0, 1])


def test_statistics_are_exact_across_batches(xp):
    far = weights(70_000) + np.float32(1e4)
    summary = calibrated(xp, Config(), a=[[0, 0], [10, 10]], b=[far, far[:9]]).get_stats_summary()
    assert summary["a"] == aq.QuantizationStatsSummary("a", 0, 10, 5, 5, 10, 4)
    both = np.concatenate([far, far[:9]]).astype(np.float64)
    assert (summary["b"].mean, summary["b"].std) == pytest.approx((both.mean(), both.std()), 1e-6)


def test_each_call_belongs_to_its_phase(xp):
    quantizer, x = aq.ModelQuantizer(), xp([1, 2])
    for call in (lambda: quantizer.calibrate("fc", x), quantizer.finish_calibration):
        with pytest.raises(aq.CalibrationError, match="start_calibration"):
            call()
    quantizer.start_calibration()
    quantizer.calibrate("fc", x)
    for call in (lambda: quantizer.quantize_tensor(x, "fc"), quantizer.start_calibration):
        with pytest.raises(aq.CalibrationError, match="finish_calibration"):
            call()
    for name in ("fc", "other"):
        with pytest.raises(aq.NonFiniteError, match=f"layer '{name}'"):
            quantizer.calibrate(name, xp([np.inf]))
    quantizer.finish_calibration()
    assert [each.num_samples for each in quantizer.get_stats_summary().values()] == [2]
    quantizer.start_calibration()
    assert quantizer.get_stats_summary() == {}


def test_each_option_changes_the_range_that_is_used(xp):
    batches = [np.arange(1, 101, dtype=np.float32), np.float32([254] * 100)]

    def reach(layer="fc", precision=None, **options):
        q = calibrated(xp, Config(**options), fc=batches).quantize_tensor(xp([7]), layer, precision)
        return float(q.scale) * q.scheme.element.max

    assert [reach(), reach("unseen"), reach(dynamic=True)] == pytest.approx([254, 7, 7])
    assert reach(precision="int4") == pytest.approx(254)
    assert reach(calibration_samples=1) == pytest.approx(100)
    assert reach(calibration_samples=1, outlier_percentile=0.05) == pytest.approx(95, rel=2**-9)
    assert reach(calibration_method=aq.CalibrationMethod.MOVING_AVERAGE) == pytest.approx(101.54)
    assert reach(layer_configs={"f?": {"dynamic": True}}) == pytest.approx(7)


def test_layers_take_their_own_precision(xp):
    rules = {"*.w": {"precision": "int4"}, "b.w": {"precision": "fp16"}, "c": {"precision": "fp8"}}
    quantizer = calibrated(xp, Config("mixed", layer_configs=rules), **{"b.w": [[127]]})
    names = [quantizer.quantize_tensor(xp([1]), name).scheme.name for name in ("a.w", "b.w", "c")]
    assert names == ["int4", "fp16", "fp8_e4m3"]
    assert quantizer.estimate_memory_savings(96).quantized_size_mb == pytest.approx(28)
    assert float(quantizer.quantize_tensor(xp([1]), "b.w", "int8").scale) == 1
    with pytest.raises(aq.OptionError, match=r"layer 'd'.*add a rule"):
        quantizer.quantize_tensor(xp([1]), "d")


def test_a_calibration_saves_and_loads(xp, tmp_path):
    config, x = Config(per_channel=True, channel_dim=-1, calibration_method="mse"), weights((50, 3))
    first, second = calibrated(xp, config, a=[x], b=[x * 2]), aq.ModelQuantizer(config)
    first.save(tmp_path / "calibration.safetensors")
    second.load(tmp_path / "calibration.safetensors")
    assert second.get_stats_summary() == first.get_stats_summary()
    ours, theirs = (each.quantize_tensor(xp(x), "b") for each in (first, second))
    np.testing.assert_allclose(xp.numpy(ours.scale), xp.numpy(theirs.scale), rtol=1e-2)
    other = calibrated(xp, Config(), c=[x])
    with pytest.raises(aq.CalibrationError, match=r"layer 'a'.*mse"):
        other.load(tmp_path / "calibration.safetensors")
    assert list(other.get_stats_summary()) == ["c"]


def test_a_device_holds_the_results(xp):
    x = xp([1, 2])
    device = device_of(x) or getattr(x, "device", None)  # A new JAX array is bound to none.
    assert aq.ModelQuantizer(device=device).quantize_tensor(x, "fc").device == device
    with pytest.raises(aq.BackendError, match="nowhere"):
        aq.ModelQuantizer(device="nowhere").quantize_tensor(x, "fc")


@pytest.mark.parametrize("scheme", [*aq.QuantizationScheme, aq.get_scheme("int4-g1000")], ids=str)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("method", ["minmax", "percentile", "kl", "mse", "cosine"])
def test_each_method_works_with_each_scheme_and_dtype(xp, scheme, dtype, method):
    x = xp(weights((2, 2100)))
    codes, params = aq.PostTrainingQuantization(scheme, dtype, method).quantize_tensor(x)
    assert xp.numpy(codes).dtype == dtype
    assert xp.list(params.quantize(x)) == xp.list(codes)
    assert aq.error(x, params.dequantize(codes)).sqnr_db > 15
    assert tuple(params.scale.shape) == {"dynamic": (2, 1), "symmetric": (), "asymmetric": ()}.get(
        scheme, (2, 3)
    )


def test_a_configured_observer_calibrates(xp):
    observer, x = aq.observer("percentile", "int8", percentile=50), xp([1, 127, 500])
    quantizer = aq.PostTrainingQuantization("symmetric", "int8", observer)
    assert xp.list(quantizer.quantize_tensor(x)[0]) == [1, 127, 127]
    observer.update(xp([254]))
    assert xp.list(quantizer.quantize_tensor(x)[0]) == [0, 64, 127]


def test_the_stateless_helpers(xp):
    x, config = weights((4, 5)), Config.int4_per_channel()
    q = aq.Quantizer.quantize_tensor(xp(x), config)
    assert_same_tensor(q, aq.quantize(x, "int4-ch0"))
    assert aq.Quantizer.compression_ratio(config, x.shape) == 80 / (10 + 16) == 80 / q.nbytes
    expected = np.mean((xp.numpy(q.dequantize()) - x) ** 2)
    assert aq.Quantizer.quantization_error(xp(x), q) == pytest.approx(expected)


@pytest.mark.parametrize(("mode", "limit"), [("int8_symmetric", 127), ("int4", 7)])
def test_symmetric_modes_are_narrow(xp, mode, limit):
    quantizer = aq.TensorQuantizer(aq.QuantizerConfig(mode, calibration_percentile=60))
    q = quantizer.quantize(xp([-100, -1, 0, 1, 100]))
    assert xp.list(q.codes) == [-limit, -limit, 0, limit, limit]
    assert tuple(q.data.shape) == (5 if limit == 127 else 3,)


def test_half_modes_are_real_casts(xp):
    x = np.float32([1e-4, 1 + 2**-8, 1 + 3 * 2**-8])
    half, brain = (aq.TensorQuantizer(aq.QuantizerConfig(mode)) for mode in ("fp16", "bf16"))
    assert xp.list(half.dequantize(half.quantize(xp(x)))) == x.astype(np.float16).tolist()
    assert xp.list(brain.dequantize(brain.quantize(xp(x))))[1:] == [1, 1 + 2**-6]


def test_running_statistics(xp):
    quantizer, x = aq.TensorQuantizer(aq.QuantizerConfig("int4", True, -1)), weights((8, 2))
    first = quantizer.quantize(xp(x))
    quantizer.config = aq.QuantizerConfig("int3", calibration_method="mse")
    second = quantizer.quantize(xp(x[:4, :]))
    assert_same_tensor(second, aq.quantize(xp(x[:4, :]), "int3", method="mse"))
    errors = [quantizer.quantization_error(xp(a), q) for a, q in ((x, first), (x[:4, :], second))]
    mean = pytest.approx((2 * errors[0] + errors[1]) / 3)
    assert quantizer.stats() == aq.QuantizerStats(24, 96 / (16 + 7), mean, ("int4", "int3"))
    quantizer.reset_stats()
    assert quantizer.stats() == aq.QuantizerStats()
    with pytest.raises(aq.ShapeError, match="axis 2"):
        aq.TensorQuantizer(aq.QuantizerConfig(per_channel=True, channel_dim=2)).quantize(xp(x))


def test_sizes_and_presets():
    ratios = [
        aq.Quantizer.compression_ratio(Config(p)) for p in ("int8", "int4", "int2", "int8-g32")
    ]
    assert ratios == [4, 8, 16, pytest.approx(32 / 9)]
    analysis = aq.ModelQuantizer(Config.int8_asymmetric()).estimate_memory_savings(100)
    assert analysis == aq.QuantizationMemoryAnalysis(100, 25, 75, 75, 4, "int8")
    assert Config.int8_symmetric() == Config()
    assert Config.mobile_optimized() == Config("int8", True, False, "minmax", 50, 0.005, True)
    edge = aq.ModelQuantizer(Config.edge_optimized())
    assert edge.quantize_tensor(weights(9), "model.embed_tokens").scheme.name == "int4"
    assert (edge.config.outlier_percentile, edge.config.calibration_samples) == (0.001, 25)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Config("int9"), "unknown format"),
        (lambda: Config(outlier_percentile=0.1), "outlier_percentile"),
        (lambda: Config(outlier_percentile=0.01, calibration_method="mse"), "its own clipping"),
        (lambda: Config(calibration_samples=0), "calibration_samples"),
        (lambda: Config(calibration_method="minimax"), "did you mean 'minmax'"),
        (lambda: Config(symmetric="no"), "True or False"),
        (lambda: Config(layer_configs={"a": {"precison": "int4"}}), "'a'.*did you mean"),
        (lambda: Config(layer_configs={"a": {"precision": "int0"}}), "'a'.*unknown format"),
        (lambda: aq.QuantizerConfig("int8_symetric"), "none of int8_symmetric"),
        (lambda: aq.QuantizerConfig(calibration_percentile=101), r"\[0, 100\]"),
        (lambda: aq.PostTrainingQuantization("symetric"), "did you mean 'symmetric'"),
        (lambda: aq.PostTrainingQuantization("int8-row", "mxfp4"), "only one"),
        (lambda: aq.Quantizer.compression_ratio(Config(), 5), "shape"),
        (lambda: aq.quantize(weights(4), "nf4", params=aq.Params(0.0)), "nonzero"),
        (lambda: aq.ModelQuantizer("int8"), "QuantizationConfig"),
        (lambda: aq.FP8Config(scaling="block"), "block_size"),
        (lambda: aq.FP8Config(seed=1), "stochastic_rounding"),
        (lambda: aq.FP8Config(nonfinite="ignore"), "nonfinite"),
        (lambda: aq.FP8Config(calibration_method="mse"), "delayed_scaling=None"),
        (lambda: aq.DelayedScaling(margin=0), "margin"),
        (lambda: aq.DelayedScaling(interval=0), "interval"),
        (lambda: aq.DelayedScaling(amax="mean"), "most_recent"),
        (lambda: aq.select_fp8_format("bias"), "gradients"),
    ],
)
def test_configs_validate_when_built(build, message):
    with pytest.raises(aq.AnyquantError, match=message):
        build()


def test_scales_never_land_on_the_wrong_channels(xp):
    x = xp(weights((4, 4)))
    with pytest.raises(aq.ShapeError, match=r"\(4, 1\)"):
        aq.quantize(x, "int8-ch1", params=aq.quantize(x, "int8-ch0").params)
    with pytest.raises(aq.ShapeError, match="calibration saw 1"):
        calibrated(xp, Config(per_channel=True), fc=[weights((1, 4))]).quantize_tensor(x, "fc")


def test_estimates_follow_any_axis_and_ignore_a_trial_in_another_precision():
    quantizer = aq.ModelQuantizer(Config(per_channel=True, channel_dim=2))
    assert quantizer.estimate_memory_savings(8).quantized_size_mb == 2
    quantizer.quantize_tensor(weights((2, 2, 2)), "fc", "int2")
    assert quantizer.estimate_memory_savings(8).quantized_size_mb == 2
    ruled = aq.ModelQuantizer(Config(layer_configs={"fc": {"precision": "int4"}}))
    ruled.quantize_tensor(weights((2, 2)), "fc", "int2")
    assert ruled.estimate_memory_savings(8).quantized_size_mb == 1


def test_an_unknown_device_is_an_error_at_once():
    with pytest.raises(aq.BackendError, match=r"no backend has the device 'bogus'.*numpy has cpu"):
        aq.ModelQuantizer(None, "bogus")


def test_mixed_means_the_layer_s_own_precision(xp):
    quantizer = aq.ModelQuantizer(Config("mixed", layer_configs={"a": {"precision": "int4"}}))
    assert str(quantizer.quantize_tensor(xp([1, -7]), "a", "mixed").scheme) == "int4"
    assert quantizer.estimate_memory_savings(8).quantized_size_mb == 1


@pytest.mark.parametrize("typo", ["layres.17.mlp", "layers.17.mpl", "Layers.17.mlp"])
def test_a_mistyped_layer_gets_its_own_range_and_a_warning(xp, typo):
    quantizer = calibrated(xp, Config(), **{f"layers.{i}.mlp": [[1]] for i in range(40)})
    with pytest.warns(aq.AnyquantWarning, match=rf"'{typo}' was not.* is 'layers\.17\.mlp'"):
        assert xp.list(quantizer.quantize_tensor(xp([254]), typo).scale) == 2


@pytest.mark.filterwarnings("error::anyquant.AnyquantWarning")
def test_no_warning_where_calibration_would_not_count(xp):
    x = xp([254])
    for q in (
        aq.ModelQuantizer().quantize_tensor(x, "b"),
        calibrated(xp, Config(dynamic=True), a=[[1]]).quantize_tensor(x, "b"),
        calibrated(xp, Config(), a=[[1]]).quantize_tensor(x, "b", "int8-g32"),
    ):
        assert xp.list(q.dequantize()) == [254]


def test_the_stateless_quantizer_needs_a_name_for_layer_configs(xp):
    x, config = xp([1, -7]), Config(layer_configs={"*embed*": {"precision": "int4"}})
    assert str(aq.Quantizer.quantize_tensor(x, config, layer_name="embed").scheme) == "int4"
    with pytest.warns(aq.AnyquantWarning, match="layer_configs is ignored"):
        assert str(aq.Quantizer.quantize_tensor(x, config).scheme) == "int8"
