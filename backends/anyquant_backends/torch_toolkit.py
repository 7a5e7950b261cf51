"""The public names for a plugin that loads Torch models. Importing this module imports Torch."""

from anyquant_backends.torch.adapter import install_packed
from anyquant_backends.torch.parameters import Assembled
from anyquant_backends.torch.running import TorchRunner

__all__ = ["Assembled", "TorchRunner", "install_packed"]
