"""Conformance checks for a plugin's own tests. Each raises ``ConformanceError`` on a failure."""

from anyquant.errors import ConformanceError
from anyquant.testing.backends import check_backend
from anyquant.testing.formats import check_format
from anyquant.testing.methods import check_method
from anyquant.testing.observers import check_observer
from anyquant.testing.transforms_and_codecs import check_codec, check_transform
from anyquant_plugins.models.calibration.conformance import check_layer_method

__all__ = [
    "ConformanceError",
    "check_backend",
    "check_codec",
    "check_format",
    "check_layer_method",
    "check_method",
    "check_observer",
    "check_transform",
]
