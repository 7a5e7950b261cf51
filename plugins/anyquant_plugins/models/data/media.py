"""Images or audio files as data for a model. A text file beside an image is its caption."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyquant as aq
from anyquant.common.text_files import read_text
from anyquant.errors import file_access
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel
from anyquant_plugins.models.data.corpus import Corpus, evenly

_SUFFIXES = {
    "images": (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
    "audio": (".aif", ".aiff", ".flac", ".mp3", ".oga", ".ogg", ".opus", ".wav"),
}
_NOUNS = {"images": "images", "audio": "audio files"}
# Recordings are cut to Whisper's limit. Other models' memory grows with the square of the length.
_SECONDS = 30


@dataclass(frozen=True)
class MediaFiles(Corpus):
    name: str
    files: Mapping[str, list[Path]]  # Each kind that is present has its files here.

    def first_tokens(self, model: LanguageModel, count: int) -> list[int]:
        raise aq.CalibrationError(f"{self.name} holds {' and '.join(self.files)}, and no text")

    def samples(self, model: LanguageModel, count: int, length: int) -> list[Any]:
        """Take evenly spaced files, because a data set is often sorted by class or speaker."""
        kind = self._kind_for(model)
        if (total := len(self.files[kind])) < count:
            raise aq.CalibrationError(
                f"{self.name} has {total} {_NOUNS[kind]}, fewer than {count}; "
                f"pass --samples {total}"
            )
        return self._prepared(model, evenly(self.files[kind], count))

    def further_samples(self, model: LanguageModel, count: int, length: int) -> list[Any]:
        """Take as many files again, because one prediction for each file is noisy."""
        files = self.files[self._kind_for(model)]
        others = evenly(sorted({*files} - {*evenly(files, count)}), count)
        return self._prepared(model, others) if others else []

    def _kind_for(self, model: LanguageModel) -> str:
        return max(self.files, key=lambda kind: (kind in model.takes, len(self.files[kind])))

    def _prepared(self, model: LanguageModel, paths: list[Path]) -> list[Any]:
        if self._kind_for(model) == "audio":
            return model.audio_samples(paths)
        return model.image_samples([(path, _caption(path)) for path in paths])

    def fingerprint(self) -> str:
        media = (path for paths in self.files.values() for path in paths)
        paths = (file for path in media for file in (path, path.with_suffix(".txt")))
        stats = ((path, path.stat()) for path in paths if path.exists())
        return repr([(path.name, stat.st_size, stat.st_mtime_ns) for path, stat in stats])


def _caption(image: Path) -> str | None:
    path = image.with_suffix(".txt")
    return " ".join(read_text(path).split()) if path.is_file() else None


def read_media(name: str, path: Path) -> MediaFiles | None:
    """Return the images and audio files in a folder and below it, or the one file that is named."""
    with file_access("read", path):
        visible = sorted(
            file
            for file in (path.rglob("*") if path.is_dir() else [path])
            # macOS and notebooks leave hidden files and folders with the same suffixes.
            if not any(part.startswith(".") for part in file.relative_to(path).parts)
        )
        files = {
            kind: paths
            for kind, suffixes in _SUFFIXES.items()
            if (paths := [x for x in visible if x.suffix.lower() in suffixes and x.is_file()])
        }
    return MediaFiles(name, files) if files else None


def open_image(path: Path) -> Any:
    """Return the image upright and in RGB."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise aq.FileFormatError(f"{path} cannot be read as an image: {error}") from None


def read_audio(path: Path, rate: int) -> Any:
    """Return the start of a recording as one channel of float32, with ``rate`` values a second."""
    try:
        import numpy as np
        import soundfile
        import soxr
    except ImportError as error:
        raise aq.BackendError(f"audio needs {error.name}; pip install 'anyquant[llm]'") from None
    try:
        with file_access("read", path), path.open("rb") as raw, soundfile.SoundFile(raw) as file:
            own_rate = file.samplerate
            channels = file.read(_SECONDS * own_rate, "float32", always_2d=True)
    except soundfile.LibsndfileError as error:
        raise aq.FileFormatError(f"{path} cannot be read as audio: {error.error_string}") from None
    if not channels.size or not np.isfinite(channels).all():
        problem = "NaN or infinity" if channels.size else "no sound"
        raise aq.FileFormatError(f"{path} holds {problem}")
    return soxr.resample(channels.mean(axis=1), own_rate, rate)
