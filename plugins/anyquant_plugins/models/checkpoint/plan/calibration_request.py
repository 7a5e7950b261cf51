"""The calibration data that a run is given, which is checked before any model is opened."""

import os
from dataclasses import dataclass

from anyquant.common.options import check_count
from anyquant.common.text_files import user_path
from anyquant.errors import OptionError
from anyquant_plugins.models.checkpoint.plan.plan import Samples
from anyquant_plugins.models.data.corpus import Corpus, check_sizes, read_corpus
from anyquant_plugins.models.policy.scale_rules import DEFAULT_OBSERVER
from anyquant_plugins.models.policy.settings import Settings


@dataclass(frozen=True)
class CalibrationRequest:
    """Asks to run the model on ``samples`` windows of text, each of ``seq_len`` tokens."""

    corpus: Corpus | None  # None stands for text that the model writes itself.
    samples: int
    seq_len: int


def text_request(
    calibration: str | os.PathLike[str] | None, samples: int | None, seq_len: int | None
) -> CalibrationRequest | None:
    """Return the request for calibration text, or None for a run without calibration."""
    if calibration is None:
        for flag, value in {"--samples": samples, "--seq-len": seq_len}.items():
            if value is not None:
                raise OptionError(f"{flag} needs --calibration FILE, or --calibration self")
        return None
    samples, seq_len = 32 if samples is None else samples, 512 if seq_len is None else seq_len
    check_sizes(samples, seq_len)
    corpus = None if calibration == "self" else read_corpus(calibration)
    return CalibrationRequest(corpus, samples, seq_len)


def samples_request(
    calibration: str | os.PathLike[str],
    samples: int | None,
    seq_len: int | None,
    settings: Settings,
) -> Samples:
    """Return the calibration inputs for an exporter that runs the model itself."""
    for flag, value in {"--seq-len": seq_len, "--bits": settings.bits}.items():
        if value is not None:
            raise OptionError(f"{flag} does not apply when calibrating on a file of model inputs")
    if samples is not None:
        check_count("samples", samples)
    return Samples(user_path(calibration), samples, settings.observer or DEFAULT_OBSERVER)
