"""What a calibrated run is asked for, checked before any model is opened."""

import os
from dataclasses import dataclass

from anyquant.checkpoint.corpus import Corpus, read_corpus
from anyquant.checkpoint.exporters.exporter import Samples
from anyquant.checkpoint.sources.windows import check_sizes
from anyquant.common.options import check_count, check_number
from anyquant.common.text_files import user_path
from anyquant.errors import OptionError
from anyquant.models.recipe import Recipe
from anyquant.observers.observer import observer as make_observer
from anyquant.scheme import Scheme


@dataclass(frozen=True)
class CalibrationRequest:
    corpus: Corpus | None  # None for the model's own text
    samples: int
    seq_len: int
    observer: str
    bits: float | None


def calibration_request(
    calibration: str | os.PathLike[str] | None,
    samples: int | None,
    seq_len: int | None,
    observer: str | None,
    bits: float | None,
    activations: Scheme | None,
    recipe: Recipe | None,
) -> CalibrationRequest | None:
    """None for a run without calibration."""
    static = activations if activations is not None and activations.per_tensor else None
    if observer is not None and static is None:
        raise OptionError("--observer sets the scales of static activations: --activations int8")
    if calibration is None:
        for flag, value in {"--samples": samples, "--seq-len": seq_len, "--bits": bits}.items():
            if value is not None:
                raise OptionError(f"{flag} needs --calibration FILE, or --calibration self")
        return None
    samples, seq_len = 32 if samples is None else samples, 512 if seq_len is None else seq_len
    check_sizes(samples, seq_len)
    observer = "minmax" if observer is None else observer
    if static is not None:
        make_observer(observer, static)
    if bits is not None:
        check_number("bits", bits, lambda value: 2 <= value <= 16, "from 2 to 16")
        if recipe is not None and any(recipe.rules.values()):
            raise OptionError("--bits chooses each layer's scheme, so rules can only keep layers")
    corpus = None if calibration == "self" else read_corpus(calibration)
    return CalibrationRequest(corpus, samples, seq_len, observer, bits)


def samples_request(
    calibration: str | os.PathLike[str],
    samples: int | None,
    seq_len: int | None,
    observer: str | None,
    bits: float | None,
    activations: Scheme,
) -> Samples:
    """For an exporter that runs its own model on the file."""
    for flag, value in {"--seq-len": seq_len, "--bits": bits}.items():
        if value is not None:
            raise OptionError(f"{flag} does not apply where calibration reads the model's inputs")
    if samples is not None:
        check_count("samples", samples)
    observer = "minmax" if observer is None else observer
    make_observer(observer, activations)
    return Samples(user_path(calibration), samples, observer)
