"""Estimates the importance of a layer's inputs without data, from the norm that produces them."""

import re
from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from anyquant_plugins.models.checkpoint.sources.source import Checkpoint
from anyquant_plugins.models.formats.gguf.conversion import Naming, floats_of, gain_shift

_NORMS = {
    r"attn_(q|k|v|qkv)\.weight$": "attn_norm",
    r"ffn_(gate|up)(_exps|_shexp)?\.weight$": "ffn_norm",
    r"^output\.weight$": "output_norm",
}


class NormImportances(Mapping[str, NDArray[np.float32]]):
    """The importances by the source's tensor names. Norms are read only when they are needed."""

    def __init__(self, source: Checkpoint, naming: Naming) -> None:
        self._source, self._naming, self._norms = source, naming, dict[str, str]()
        for name, (theirs, _) in naming.places.items():
            is_tied_head = theirs == "token_embd.weight" and "output.weight" not in naming.shapes
            for layer, replacement in _NORMS.items():
                norm, follows_norm = re.subn(
                    layer, replacement, "output.weight" if is_tied_head else theirs
                )
                if (
                    follows_norm
                    and naming.shapes.get(f"{norm}.weight") == naming.shapes[theirs][-1:]
                ):
                    self._norms[name] = norm

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        """Return each input's mean square, if every normalized value had a mean square of 1."""
        parts = (
            self._naming.members.get(f"{self._norms[name]}.{x}", []) for x in ("weight", "bias")
        )
        squares = sum(self._values(info.name) ** 2 for part in parts for info in part)
        # A small gain often belongs to a channel with huge values, which must still count.
        floor = np.median(squares) / 4
        return np.asarray(np.nan_to_num(squares + (floor or 1)), np.float32)

    def _values(self, name: str) -> NDArray[np.float32]:
        return floats_of(self._source.read(name)) + gain_shift(self._source, name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._norms)

    def __len__(self) -> int:
        return len(self._norms)
