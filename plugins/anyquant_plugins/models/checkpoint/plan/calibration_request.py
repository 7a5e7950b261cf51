"""The data that a run is given, which is checked before any model is opened."""

import os
from dataclasses import dataclass, replace
from functools import cached_property

from anyquant.common.options import check_count
from anyquant.common.text_files import user_path
from anyquant.errors import OptionError
from anyquant_plugins.models.checkpoint.exporters.abilities import (
    CalibratesActivations,
    HasMixtures,
)
from anyquant_plugins.models.checkpoint.exporters.exporter import Exporter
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


@dataclass(frozen=True)
class DataOptions:
    """The options that give a run data, as the user wrote them."""

    calibration: str | os.PathLike[str] | None
    samples: int | None
    seq_len: int | None
    imatrix: str | os.PathLike[str] | None

    @cached_property
    def _corpus(self) -> Corpus | None:
        assert self.calibration is not None
        return None if self.calibration == "self" else read_corpus(self.calibration)

    def request(
        self, exporter: Exporter | None, settings: Settings
    ) -> CalibrationRequest | Samples | None:
        """Return the text or images to calibrate on, or the inputs that the exporter runs."""
        calibration, samples, seq_len = self.calibration, self.samples, self.seq_len
        if calibration is None:
            for flag, value in {"--samples": samples, "--seq-len": seq_len}.items():
                if value is not None:
                    raise OptionError(f"{flag} needs --calibration FILE, or --calibration self")
            return None
        if self.imatrix is not None:
            raise OptionError(
                "calibration finds its own importances; give it or an importance matrix"
            )
        if settings.budget.bits is not None and isinstance(exporter, HasMixtures):
            raise OptionError("--bits does not apply to this format's block types; give --size")
        if not isinstance(exporter, CalibratesActivations):
            samples = 32 if samples is None else samples
            seq_len = 512 if seq_len is None else seq_len
            check_sizes(samples, seq_len)
            return CalibrationRequest(self._corpus, samples, seq_len)
        if settings.budget.bits is not None:
            raise OptionError("--bits does not apply when calibrating on a file of model inputs")
        if samples is not None:
            check_count("samples", samples)
        if settings.fits_weights or settings.chain.before:
            method = replace(settings, method=settings.method or "mse").method_name
            raise OptionError(
                f"this format calibrates only activations, so {method} does not apply"
            )
        observer, options = settings.observer or (DEFAULT_OBSERVER, {})
        return Samples(user_path(calibration), samples, observer, seq_len, options)
