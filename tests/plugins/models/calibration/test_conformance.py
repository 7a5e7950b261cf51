"""``check_layer_method`` passes the bundled layer methods, and finds wrong ones."""

import numpy as np
import pytest

import anyquant as aq
from anyquant import extend as ax, testing
from anyquant_plugins.models.calibration.methods.compensated import Compensated
from anyquant_plugins.models.calibration.methods.gptq import Gptq
from example_plugins import Shear
from samples import weights


@pytest.mark.parametrize("name", ["gptq", "awq", "smoothquant", "compensated"])
def test_the_bundled_layer_methods_conform(name):
    testing.check_layer_method(name)
    sheared = aq.Scheme(aq.Int(4), (None,), transform=Shear(8))
    testing.check_layer_method(name, ["trellis2", "binary-row", "nf4-h64", sheared])


@pytest.mark.needs("gguf")
@pytest.mark.parametrize("name", ["gptq", "compensated"])
def test_they_conform_on_iq_types(name):
    testing.check_layer_method(name, ["iq2_xxs", "iq3_s", "iq1_s"])


@pytest.mark.needs("gguf")
@pytest.mark.parametrize("scheme", ["iq1_m", "iq2_xs", "iq3_xxs"])
def test_errors_are_passed_on_inside_a_single_iq_record(scheme):
    weight, x = weights((16, 256)), weights((1024, 32), seed=1) @ weights((32, 256), seed=2)
    x = x + x.std() / 8 * weights((1024, 256), seed=3)
    problem = ax.Problem(weight, aq.get_scheme(scheme), x.T @ x / len(x), None, {}, [])
    tensors = (method.solve(problem) for method in (ax.LayerMethod(), Gptq(), Compensated()))
    plain, passed, refined = (np.sum((x @ (q.dequantize() - weight).T) ** 2) for q in tensors)
    assert refined < passed < plain / 2


class Careless(ax.LayerMethod):
    def solve(self, problem):
        return aq.quantize(problem.weight * 0.7, problem.scheme)


class Overwriting(ax.LayerMethod):
    def solve(self, problem):
        problem.hessian[0, 0] += 1
        return super().solve(problem)


class Inverting(ax.LayerMethod):
    def solve(self, problem):
        np.linalg.cholesky(problem.hessian)
        return super().solve(problem)


class Vanishing(ax.LayerMethod):
    equalizes = True

    def factors(self, weights, schemes, inputs):
        return inputs.amax


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Careless, "keeps the outputs"),
        (Overwriting(), "input unmodified"),
        (Inverting, "always zero"),
        (Vanishing, "not all positive"),
    ],
)
def test_the_kit_finds_a_wrong_layer_method(method, message):
    with pytest.raises(aq.ConformanceError, match=message):
        testing.check_layer_method(method)


def test_a_layer_method_needs_a_model():
    aq.register("layer_method", "careless", Careless)
    for method in ("careless", Careless, Careless()):
        with pytest.raises(aq.OptionError, match="needs a model and calibration data"):
            aq.quantize(weights((2, 8)), "int8", method=method)
    with pytest.raises(aq.PluginError, match="belongs to plugin"):
        aq.register("layer_method", "mse", Careless)
