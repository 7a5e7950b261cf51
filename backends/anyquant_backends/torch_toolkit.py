"""The public names for a plugin that loads Torch models. Importing this module imports Torch."""

from anyquant_backends.torch.running import TorchRunner

__all__ = ["TorchRunner"]
