"""The public names for a loader whose models are Torch's. Importing this imports Torch."""

from anyquant_backends.torch.running import TorchRunner

__all__ = ["TorchRunner"]
