"""The usual choices as enums. Their plain strings work as well, and so do a plugin's names."""

from enum import StrEnum


class QuantizationPrecision(StrEnum):
    INT2 = "int2"
    INT4 = "int4"
    INT8 = "int8"
    INT16 = "int16"
    FP16 = "fp16"
    MIXED = "mixed"


class QuantizationScheme(StrEnum):
    SYMMETRIC = "symmetric"
    ASYMMETRIC = "asymmetric"
    DYNAMIC = "dynamic"


class CalibrationMethod(StrEnum):
    MINMAX = "minmax"
    MOVING_AVERAGE = "moving_average"
    PERCENTILE = "percentile"
    ENTROPY = "entropy"
    KL = "kl"
    MSE = "mse"
    COSINE = "cosine"


class QuantizationMode(StrEnum):
    INT8_SYMMETRIC = "int8_symmetric"
    INT8_ASYMMETRIC = "int8_asymmetric"
    INT4 = "int4"
    FP16 = "fp16"
    BF16 = "bf16"


class FP8Format(StrEnum):
    E4M3 = "e4m3"
    E5M2 = "e5m2"
    E4M3FNUZ = "e4m3fnuz"
    E5M2FNUZ = "e5m2fnuz"


class ScalingStrategy(StrEnum):
    PER_TENSOR = "per_tensor"
    PER_CHANNEL = "per_channel"
    PER_TOKEN = "per_token"
    BLOCK = "block"
