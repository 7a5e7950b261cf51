"""Merges the LoRA adapters that peft saves. This needs neither peft nor Torch."""

from pathlib import Path

from anyquant_plugins.models.checkpoint.sources.adapters import AdapterFormat, Merge
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.libraries.peft.config import read_config

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class PeftFormat(AdapterFormat):
    config_file = "adapter_config.json"
    weight_files = WEIGHT_FILES

    def base_of(self, config: Path) -> tuple[str | None, str | None]:
        lora = read_config(config)
        return lora.base, lora.revision

    def merge(self, base: Checkpoint, adapter: Checkpoint, config: Path) -> Merge:
        from anyquant_plugins.models.libraries.peft.merge import merge  # This imports Numba.

        return merge(base, adapter, read_config(config))


CONVENTIONS = PeftFormat()
