"""The mathematics of the calibrated methods, on each library."""

import numpy as np
import pytest

import anyquant as aq
from anyquant.extend import Inputs, LayerMethod, Problem
from anyquant_plugins.models.calibration.methods.compensated import Compensated
from anyquant_plugins.models.calibration.methods.equalization import Awq, SmoothQuant
from anyquant_plugins.models.calibration.methods.factor import factorize
from anyquant_plugins.models.calibration.methods.gptq import Gptq
from anyquant_plugins.models.calibration.methods.refinement import Errors
from samples import assert_same_tensor, weights

pytestmark = pytest.mark.in_place

WIDTH = 160
W = weights((24, WIDTH))
# Correlated inputs, with a few large columns.
X = weights((800, WIDTH), seed=1) @ (
    np.eye(WIDTH, dtype="f4") + weights((WIDTH, WIDTH), seed=2) / 8
)
X[:, ::37] *= 12


def solve(xp, method, scheme, x=X, weight=W, drift=None):
    notices, scheme = [], aq.get_scheme(scheme)
    drift = None if drift is None else xp(drift)
    q = method.solve(Problem(xp(weight), scheme, xp(x.T @ x / len(x)), drift, {}, notices))
    return q, notices


def loss(xp, q, x=X):
    return np.mean(np.square(X @ W.T - x @ xp.numpy(q.dequantize()).T))


@pytest.mark.parametrize(
    "scheme",
    [
        "int4-g32",
        "uint3-g64",
        "int4",
        "int3-8x32",
        "fp4-row",
        "nvfp4",
        "mxfp4",
        "nf4",
        "q4_0",
        "q4_k",
    ],
)
def test_each_step_lowers_the_output_error(xp, scheme):
    methods = (LayerMethod(), Gptq(0.03), Compensated(0.03))
    nearest, gptq, refined = (loss(xp, solve(xp, method, scheme)[0]) for method in methods)
    assert refined < gptq < 0.85 * nearest


def test_gptq_follows_the_paper_s_recurrence(xp):
    q, _ = solve(xp, Gptq(), "int4-row")
    hessian = (X.T @ X / len(X)).astype(np.float64)
    order = np.argsort(-np.diag(hessian))
    hessian += 0.01 * hessian[order[WIDTH // 2], order[WIDTH // 2]] * np.eye(WIDTH)
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)])).T
    w, scale, codes = W[:, order].astype(np.float64), xp.numpy(q.scale)[:, 0], np.empty(W.shape)
    for turn, column in enumerate(order):
        codes[:, column] = np.clip(np.rint(w[:, turn] / scale), -8, 7)
        w -= np.outer((w[:, turn] - codes[:, column] * scale) / upper[turn, turn], upper[turn])
    assert np.mean(xp.numpy(q.codes) != codes) < 0.01


def test_the_correction_makes_up_for_damaged_inputs(xp):
    damaged = X * np.float32(0.9)
    drift = W @ ((X - damaged).T @ damaged) / len(X)
    errors = [
        loss(
            xp,
            solve(xp, Compensated(0.01, correction=share), "int8-row", damaged, drift=drift)[0],
            damaged,
        )
        for share in (0, 0.5, 1)
    ]
    assert errors[2] < errors[1] / 10 < errors[0] / 30


@pytest.mark.parametrize("method", [Gptq, Compensated])
def test_degenerate_inputs_are_survived_and_reported(xp, method):
    ones = np.ones((4, WIDTH), np.float32)
    q, notices = solve(xp, method(damping=1e-9), "int4-g32", ones)
    assert "damping rose" in notices[0]
    assert np.isfinite(xp.numpy(q.dequantize())).all()

    q, notices = solve(xp, method(), "int4-g32", ones * 0)
    assert "rounded to nearest" in notices[0]
    assert_same_tensor(q, solve(xp, LayerMethod(), "int4-g32", ones * 0)[0])

    dead = X * (np.arange(WIDTH) >= 40)
    q, notices = solve(xp, method(), "int8-g32", dead)
    assert "input columns are always zero" in notices[0]
    assert aq.error(xp(W), q).sqnr_db > 30


def factors_of(xp, method, weight, x):
    inputs = Inputs(xp(np.abs(x).max(0)), xp(np.abs(x).mean(0)), xp(x.T @ x / len(x)))
    return method.factors([xp(weight)], [aq.get_scheme("int3-g32")], inputs)


@pytest.mark.parametrize("method", [Awq(), SmoothQuant(), Compensated()], ids=str)
def test_columns_with_large_inputs_are_enlarged_and_zeros_do_no_harm(xp, method):
    weight, x = W * (np.arange(WIDTH) < 128), X * (np.arange(WIDTH) != 5)
    factors = xp.numpy(factors_of(xp, method, weight, x))
    assert np.isfinite(factors).all()
    assert factors.min() > 0
    assert factors[:128:37].min() > 1.3 * np.median(factors[:128])


def test_awq_leaves_alone_what_it_cannot_improve(xp):
    assert factors_of(xp, Awq(), W * 0, X) is None
    assert factors_of(xp, Awq(), W, X * 0) is None


def test_smoothquant_evens_out_the_extremes(xp):
    factors = xp.numpy(factors_of(xp, SmoothQuant(alpha=0.5), W, X))
    balance = np.abs(X / factors).max(0) / np.abs(W * factors).max(0)
    np.testing.assert_allclose(balance, balance[0], rtol=1e-4)


def test_offsets_are_fitted_with_the_scales(xp):
    scheme = aq.Scheme("uint3", (WIDTH,), offset_dtype="fp32")
    q, _ = solve(xp, Compensated(1e-6), scheme)
    codes, actual = xp.numpy(q.codes).astype("f8"), [xp.numpy(x)[:, 0] for x in (q.scale, q.offset)]
    for row, levels in enumerate(codes):
        design = X @ np.stack([levels, np.ones(WIDTH)], axis=1)
        best = np.linalg.lstsq(design, X @ W[row].astype("f8"))[0]
        np.testing.assert_allclose([part[row] for part in actual], best, rtol=1e-3)


def test_the_factor_solves_the_damped_system(xp):
    x, right = weights((900, 600)), weights((600, 5), seed=1)
    hessian = x.T @ x / len(x) * np.outer(gains := np.logspace(-1, 1, 600, dtype="f4"), gains)
    factor = factorize(xp(hessian), 0.3, [])
    damped = hessian.astype(np.float64) + 0.3 * float(factor.unit) * np.eye(600)
    found = xp.numpy(factor.solve(xp(right)))
    assert aq.error(np.linalg.solve(damped, right), found).sqnr_db > 80


@pytest.mark.parametrize("scheme", ["int4-g32", "int4-g48", "int4-row"])
def test_each_pass_sees_the_errors_as_they_now_are(xp, scheme):
    hessian, values = np.cov(weights((500, 600))).astype("f4"), weights((500, 3))
    errors = Errors(xp(values.copy()), xp(hessian), aq.get_scheme(scheme))
    for size in (errors.width, 128, errors.width):
        seen = np.zeros(500, int)
        for part, pull in errors.pulls(size):
            np.testing.assert_allclose(xp.numpy(pull), hessian[part] @ values, atol=1e-4)
            errors.values[part, :] *= -0.5
            values[part] *= -0.5
            seen[part] += 1
        assert (seen == 1).all()
