"""The public names for a plugin that loads Torch models. Importing this module imports Torch."""

from anyquant_plugins.models.frameworks.torch.adapter import install_packed
from anyquant_plugins.models.frameworks.torch.parameters import Assembled
from anyquant_plugins.models.frameworks.torch.runner import TorchRunner

__all__ = ["Assembled", "TorchRunner", "install_packed"]
