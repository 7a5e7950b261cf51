import numpy as np
import pytest

import anyquant as aq

X = np.array([[0.0, 1.0, -2.0, 7.0], [0.0, 14.0, 3.0, -5.0]], np.float32)


def calibrated():
    quantizer = aq.ModelQuantizer()
    with quantizer.calibration():
        quantizer.calibrate("a", X)
        quantizer.calibrate("b", X)
    return quantizer


def used(quantizer):
    quantizer.quantize(X)
    quantizer.quantize(X)
    return quantizer


REPRS = {
    "<Int int4: -8 to 7>": lambda: aq.Int(4),
    "<Float fp8_e4m3: 4 exponent and 3 mantissa bits, up to 448>": lambda: aq.get_format("fp8"),
    "<Codebook nf4: 16 values, -1 to 1>": lambda: aq.get_scheme("nf4").element,
    "<PowerOfTwo e8m0: 2^-127 to 2^127>": aq.PowerOfTwo,
    "<Scheme int4-g64>": lambda: aq.get_scheme("int4-g64"),
    "<Scheme mxfp4: fp4_e2m1-g32 (e8m0 scale)>": lambda: aq.get_scheme("mxfp4"),
    "<QuantizedTensor int4-row, shape (2, 4), from float32, 12 bytes, 12 bits per value>": (
        lambda: aq.quantize(X, "int4-row")
    ),
    "Params(scale=<shape (2, 1), 1 to 2>)": lambda: aq.quantize(X, "int4-row").params,
    "Params(scale=2)": lambda: aq.quantize(X, "int4").params,
    "Params(scale=0.5, zero_point=3, scale_params=Params(scale=<shape (0,)>))": (
        lambda: aq.Params(0.5, 3, scale_params=aq.Params(X[0, :0]))
    ),
    "Recipe('nf4', {'a': None, 'b': 'int8'})": lambda: aq.Recipe("nf4", {"a": None, "b": "int8"}),
    "<Observer percentile for int8, percentile=99.9, 8 values seen>": (
        lambda: aq.observer("percentile", "int8").update(X)
    ),
    "ErrorReport(mse=35.5, mae=4, max_error=14, cosine=1.000000, sqnr_db=0.00)": (
        lambda: aq.error(X, 2 * X)
    ),
    "<ModelQuantizer int8 by minmax, 2 layers calibrated>": calibrated,
    "<ModelQuantizer mixed by minmax, 0 layers calibrated>": (
        lambda: aq.ModelQuantizer(aq.QuantizationConfig("mixed"))
    ),
    "<FP8Quantizer fp8_e4m3, delayed scaling, 2 tensors cast>": lambda: used(aq.FP8Quantizer()),
    "<TensorQuantizer int8_narrow by percentile, 16 values quantized>": (
        lambda: used(aq.TensorQuantizer())
    ),
    "<PostTrainingQuantization int8 by minmax>": aq.PostTrainingQuantization,
    "<QuantizationParams int4, scale=2, zero_point=0, -8 to 7>": (
        lambda: aq.PostTrainingQuantization("int4").quantize_tensor(X)[1]
    ),
    "Quantizer()": aq.Quantizer,
}


@pytest.mark.parametrize("expected", REPRS)
def test_repr(expected):
    assert repr(REPRS[expected]()) == expected
