"""Conformance checks for a plugin's own tests. Each raises ``ConformanceError`` on a failure."""

from anyquant.common.lazy_names import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__)
