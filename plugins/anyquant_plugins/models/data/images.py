"""A folder of images as calibration or evaluation data. A text file beside one is its caption."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyquant as aq
from anyquant.common.text_files import read_text
from anyquant.errors import file_access
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel
from anyquant_plugins.models.data.corpus import Corpus

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


@dataclass(frozen=True)
class ImageFolder(Corpus):
    name: str
    images: tuple[Path, ...]

    def first_tokens(self, model: LanguageModel, count: int) -> list[int]:
        raise aq.CalibrationError(f"{self.name} holds images, and no text")

    def samples(self, model: LanguageModel, count: int, length: int) -> list[Any]:
        """Take evenly spaced images, because a data set is often sorted by class."""
        if (total := len(self.images)) < count:
            raise aq.CalibrationError(
                f"{self.name} has {total} images, fewer than {count}; pass --samples {total}"
            )
        chosen = (self.images[index * total // count] for index in range(count))
        return model.image_samples([(path, _caption(path)) for path in chosen])

    def fingerprint(self) -> str:
        paths = (file for path in self.images for file in (path, path.with_suffix(".txt")))
        stats = ((path, path.stat()) for path in paths if path.exists())
        return repr([(path.name, stat.st_size, stat.st_mtime_ns) for path, stat in stats])


def _caption(image: Path) -> str | None:
    path = image.with_suffix(".txt")
    return " ".join(read_text(path).split()) if path.is_file() else None


def read_images(name: str, path: Path) -> ImageFolder | None:
    if not path.is_dir():
        return None
    with file_access("read", path):
        images = sorted(
            file
            for file in path.rglob("*")
            if file.suffix.lower() in _SUFFIXES and file.is_file()
            # macOS and notebooks leave hidden files and folders with the same suffixes.
            if not any(part.startswith(".") for part in file.relative_to(path).parts)
        )
    return ImageFolder(name, tuple(images)) if images else None
