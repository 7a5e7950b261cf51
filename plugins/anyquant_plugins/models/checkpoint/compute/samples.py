"""The samples that a run calibrates on, and those that it keeps aside to measure its loss."""

from typing import Any, NamedTuple

from anyquant.errors import CalibrationError, FileFormatError
from anyquant_plugins.models.checkpoint.plan.calibration_request import CalibrationRequest
from anyquant_plugins.models.checkpoint.sources.language_model import LanguageModel
from anyquant_plugins.models.data.corpus import further_count, samples_of


class Split(NamedTuple):
    fitted: list[Any]
    aside: list[Any]
    why_none: str = (
        "the data has no samples beyond the calibration's; give more, or lower --samples"
    )


def split_samples(request: CalibrationRequest, model: LanguageModel, has_goal: bool) -> Split:
    """Return the requested samples, and further ones where the data has them.

    A loss goal cannot do without those, so it takes some of the requested ones if there are few.
    """
    corpus, count, length = request.corpus, request.samples, request.seq_len
    if corpus is None:
        written = samples_of(None, model, count + further_count(count), length)
        return Split(written[:count], written[count:])
    fitted = samples_of(corpus, model, count, length)
    try:
        aside = corpus.further_samples(model, count, length)
    except FileFormatError as error:  # The samples that were asked for are intact.
        if not has_goal:
            return Split(fitted, [], str(error))
        aside = []
    if has_goal and (lacking := max(count // 4, 1) - len(aside)) > 0:
        if count < 2:
            raise CalibrationError(
                f"{corpus.name} has one sample, and --max-loss needs another to measure the loss on"
            )
        return Split(fitted[:-lacking], [*fitted[-lacking:], *aside])
    return Split(fitted, aside)
