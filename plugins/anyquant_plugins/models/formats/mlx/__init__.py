"""Reads and writes the model folders of mlx-lm. Neither needs MLX."""

from anyquant_plugins.models.checkpoint.sources.runtime import Runtime, Verifier
from anyquant_plugins.models.checkpoint.sources.source import Checkpoint

FORMAT = "mlx"


class _MlxLm(Runtime):
    format = FORMAT
    needs_folder = True

    def loading_code(self, source: Checkpoint, format: str, folder: str) -> str | None:
        code = f"from mlx_lm import load\nmodel, tokenizer = load({folder!r})"
        return code if format == FORMAT else None

    def verifier(self, source: Checkpoint, format: str) -> Verifier | None:
        if format != FORMAT or source.config is None:
            return None
        from anyquant_plugins.models.formats.mlx.verifier import MlxVerifier

        return MlxVerifier(source)


RUNTIME = _MlxLm()
