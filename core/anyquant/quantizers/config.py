"""The configuration of ``ModelQuantizer`` and ``Quantizer``."""

import dataclasses
import fnmatch
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from anyquant.common.options import check_count, check_number, suggestion
from anyquant.errors import OptionError, naming
from anyquant.methods.lookup import get_method
from anyquant.quantizers.engine import Precision, check_axis, check_flags, scheme_for
from anyquant.scheme import Scheme


@dataclass(frozen=True)
class QuantizationConfig:
    """The settings of ``ModelQuantizer`` and ``Quantizer``.

    Args:
        precision: a format; a preset or scheme, which sets its own blocks and symmetry; or
            ``"mixed"``, which requires ``layer_configs`` to give each layer a precision.
        symmetric: quantize symmetrically, rather than with a fitted zero point.
        per_channel: use a scale per index of ``channel_dim``, rather than one per tensor.
        calibration_method: an observer's name or, with ``dynamic``, the name of any method.
        calibration_samples: the maximum number of calibration batches per layer.
        outlier_percentile: the fraction of values to clip (of each tail, if asymmetric), below 0.1.
        dynamic: use each tensor's own range, even for a calibrated layer.
        layer_configs: maps layer names or globs to the fields that differ for those layers. A name
            wins over a glob, and an earlier glob over a later one.
        channel_dim: the axis of the channels.
    """

    precision: Precision = "int8"
    symmetric: bool = True
    per_channel: bool = False
    calibration_method: str = "minmax"
    calibration_samples: int | None = None
    outlier_percentile: float = 0.0
    dynamic: bool = False
    layer_configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    channel_dim: int = 0

    def __post_init__(self) -> None:
        check_flags(self, "symmetric", "per_channel", "dynamic")
        check_axis(self.channel_dim)
        if self.calibration_samples is not None:
            check_count("calibration_samples", self.calibration_samples)
        tail = self.outlier_percentile
        check_number("outlier_percentile", tail, lambda t: 0 <= t < 0.1, "a fraction in [0, 0.1)")
        get_method(*self._method, None if self._mixed else self._scheme())
        if not isinstance(self.layer_configs, Mapping):
            raise OptionError("layer_configs must map layer names or globs to overrides")
        copies = {}
        for pattern, overrides in self.layer_configs.items():
            with naming(f"layer_configs[{pattern!r}]"):
                copies[pattern] = _checked(pattern, overrides)
                dataclasses.replace(self, **copies[pattern], layer_configs={})
        object.__setattr__(self, "layer_configs", copies)

    @classmethod
    def int8_symmetric(cls) -> "QuantizationConfig":
        """Return the default config: int8 with one scale per tensor."""
        return cls()

    @classmethod
    def int8_asymmetric(cls) -> "QuantizationConfig":
        """Return a config for int8 with one scale and zero point per tensor."""
        return cls(symmetric=False)

    @classmethod
    def int4_per_channel(cls) -> "QuantizationConfig":
        """Return a config for symmetric int4 with a scale per index of the first axis."""
        return cls("int4", per_channel=True)

    @classmethod
    def mobile_optimized(cls) -> "QuantizationConfig":
        """Return a config for dynamic int8 that clips 0.5% of the values."""
        return cls(dynamic=True, outlier_percentile=0.005, calibration_samples=50)

    @classmethod
    def edge_optimized(cls) -> "QuantizationConfig":
        """Return a config for dynamic int8 that clips 0.1% of values, with embeddings in int4."""
        layers = {"*embed*": {"precision": "int4"}}
        return cls(
            dynamic=True, outlier_percentile=0.001, calibration_samples=25, layer_configs=layers
        )

    @property
    def _mixed(self) -> bool:
        return is_mixed(self.precision)

    @property
    def _method(self) -> tuple[str, dict[str, Any]]:
        name, tail = self.calibration_method, self.outlier_percentile
        if not tail:
            return name, {}
        if str(name).lower() not in ("minmax", "percentile"):
            raise OptionError(f"{name} chooses its own clipping; drop outlier_percentile")
        return "percentile", {"percentile": round(100 * (1 - tail), 10)}

    def _scheme(self, precision: Precision | None = None) -> Scheme:
        if precision is None and self._mixed:
            raise OptionError(
                "under precision='mixed' only layer_configs gives a precision, and none applies "
                "here; add a rule, such as '*': {'precision': 'int8'}"
            )
        axis = self.channel_dim if self.per_channel else None
        return scheme_for(precision or self.precision, self.symmetric, axis=axis)

    @cached_property
    def _globs(self) -> list[str]:
        """The rules with a wildcard. Only these are scanned; plain names are looked up."""
        return [rule for rule in self.layer_configs if set(rule) & set("*?[")]

    def _for_layer(self, name: str) -> "QuantizationConfig":
        if not isinstance(name, str):
            raise OptionError(f"a layer's name must be a string, not a {type(name).__name__}")
        globs = (glob for glob in self._globs if fnmatch.fnmatchcase(name, glob))
        rule = name if name in self.layer_configs else next(globs, None)
        if rule is None:
            return self
        return dataclasses.replace(self, **self.layer_configs[rule], layer_configs={})


def is_mixed(precision: Precision | None) -> bool:
    return isinstance(precision, str) and precision.strip().lower() == "mixed"


def _checked(pattern: object, overrides: Any) -> dict[str, Any]:
    names = [setting.name for setting in dataclasses.fields(QuantizationConfig)]
    names.remove("layer_configs")
    if isinstance(overrides, QuantizationConfig):
        overrides = {name: getattr(overrides, name) for name in names}
    if not isinstance(pattern, str) or not isinstance(overrides, Mapping):
        raise OptionError("a rule must map a name to overrides, such as {'precision': 'int4'}")
    for name in overrides.keys() - set(names):
        raise OptionError(f"a layer has no option {name!r}; {suggestion(name, names)}")
    return dict(overrides)
