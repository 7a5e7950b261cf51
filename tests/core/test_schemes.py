import copy
import dataclasses

import numpy as np
import pytest

import anyquant as aq
from samples import INTEGERS, MINIFLOATS


@pytest.mark.parametrize("name", INTEGERS + MINIFLOATS)
@pytest.mark.parametrize("suffix", ["", "-row", "-ch2", "-ch-1", "-g64", "-128x64"])
def test_a_name_comes_back_as_written(name, suffix):
    assert aq.get_scheme(name + suffix).name == name + suffix


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("INT4-Asym-G128", aq.Scheme(aq.Int(4), (1, 128), asymmetric=True)),
        ("uint8", aq.Scheme(aq.Int(8, signed=False), asymmetric=True)),
        ("uint8-asym", aq.Scheme("uint8")),
        ("float8_e4m3fn-row", aq.Scheme(aq.Float(4, 3, 7, "fn"), (None,))),
        ("fp8-1x128", aq.Scheme("fp8_e4m3", (128,))),
        (" bfloat16 ", aq.Scheme("bf16", scale_dtype=None)),
    ],
)
def test_spellings(name, scheme):
    assert aq.get_scheme(name) == scheme
    assert hash(aq.get_scheme(name)) == hash(copy.deepcopy(scheme))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("in4-g64", "did you mean 'int4-g64'"),
        ("int4-group64", "did you mean 'int4-g64'"),
        ("int4-g64-asym", "did you mean 'int4-asym-g64'"),
        ("int8-rows", "did you mean 'int8-row'"),
        ("int8-channel", "did you mean 'int8-ch0'"),
        ("int4-g0", "positive"),
        ("fp16-row", "takes no suffix"),
        ("", "anyquant list"),
        (8, "expected a Scheme"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(aq.SchemeError, match=message):
        aq.get_scheme(name)


@pytest.mark.parametrize(
    "build",
    [
        lambda: aq.Int(1),
        lambda: aq.Int(8, signed=False, narrow=True),
        lambda: aq.Float(9, 3, 255),
        lambda: aq.Float(4, 3, 7, "nan"),
        lambda: aq.Codebook((1, 0)),
        lambda: aq.Scheme("int8", (2, 2, 2)),
        lambda: aq.Scheme("int8", (2,), axis=0),
        lambda: aq.Scheme("int8", asymmetric=True, offset_dtype="fp16"),
        lambda: aq.Scheme("uint4", zero_point=128),
        lambda: aq.Scheme("bf16"),
        lambda: aq.Scheme("fp16", (4,), scale_dtype=None),
        lambda: aq.get_scheme("fp16", scale_dtype="fp16"),
    ],
)
def test_contradictions_are_refused(build):
    with pytest.raises(aq.SchemeError):
        build()


def test_schemes_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        aq.get_scheme("int8").block = (2,)


def test_a_scale_dtype_may_be_a_library_s_dtype():
    assert aq.get_scheme("int8", scale_dtype=np.float16).name == "int8 (fp16 scale)"


def test_every_error_is_also_a_built_in_one():
    errors = [getattr(aq, name) for name in aq.__all__ if name.endswith("Error")]
    errors.remove(aq.AnyquantError)
    assert errors
    for error in errors:
        assert issubclass(error, aq.AnyquantError)
        assert issubclass(error, ValueError | TypeError | OSError | RuntimeError | AssertionError)


def test_flags_and_axes_of_the_wrong_type_are_refused():
    with pytest.raises(aq.SchemeError, match="signed must be True or False, not 2"):
        aq.Int(4, signed=2)
    with pytest.raises(aq.SchemeError, match="run_axis is -1"):
        aq.Scheme(aq.Int(4), run_axis=-1.0)
