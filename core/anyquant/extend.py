"""The public names for writing plugins: methods, backends, kernels, readers and exporters."""

from anyquant.common.lazy_names import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__)
