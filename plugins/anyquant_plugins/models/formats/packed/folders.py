"""The checks that every exporter of another tool's model folder makes."""

from pathlib import Path

from anyquant import CheckpointError, OptionError
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint


def check_is_folder(format: str, output: Path) -> None:
    if output.suffix.lower() == ".safetensors":
        raise OptionError(
            f"{format} is a folder, not {output.name}; name a folder, or use --format anyquant"
        )


def check_has_config(format: str, checkpoint: Checkpoint) -> None:
    if checkpoint.config is None:
        raise CheckpointError(
            f"{format} needs a config.json, and {checkpoint.source.name} has none; give the "
            "model's folder, or use --format anyquant"
        )
