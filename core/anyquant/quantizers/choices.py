"""Enums of the usual option values. Plain strings work as well, and so do a plugin's names."""

from enum import StrEnum


class QuantizationPrecision(StrEnum):
    """The usual values of ``QuantizationConfig.precision``."""

    INT2 = "int2"
    INT4 = "int4"
    INT8 = "int8"
    INT16 = "int16"
    FP16 = "fp16"
    MIXED = "mixed"


class QuantizationScheme(StrEnum):
    """The usual values of ``PostTrainingQuantization``'s ``scheme``."""

    SYMMETRIC = "symmetric"
    ASYMMETRIC = "asymmetric"
    DYNAMIC = "dynamic"


class CalibrationMethod(StrEnum):
    """The bundled observers, for any ``calibration_method``."""

    MINMAX = "minmax"
    MOVING_AVERAGE = "moving_average"
    PERCENTILE = "percentile"
    ENTROPY = "entropy"
    KL = "kl"
    MSE = "mse"
    COSINE = "cosine"


class QuantizationMode(StrEnum):
    """The usual values of ``QuantizerConfig.mode``."""

    INT8_SYMMETRIC = "int8_symmetric"
    INT8_ASYMMETRIC = "int8_asymmetric"
    INT4 = "int4"
    FP16 = "fp16"
    BF16 = "bf16"


class FP8Format(StrEnum):
    """The usual values of ``FP8Config.format``."""

    E4M3 = "e4m3"
    E5M2 = "e5m2"
    E4M3FNUZ = "e4m3fnuz"
    E5M2FNUZ = "e5m2fnuz"


class ScalingStrategy(StrEnum):
    """Which values share a scale, for ``FP8Config.scaling``."""

    PER_TENSOR = "per_tensor"
    PER_CHANNEL = "per_channel"
    PER_TOKEN = "per_token"
    BLOCK = "block"
