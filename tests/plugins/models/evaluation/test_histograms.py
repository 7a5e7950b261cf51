"""The report's histograms under schemes with a transform or a codec."""

from pathlib import Path

import numpy as np
import pytest

import anyquant as aq
from anyquant_plugins.models.evaluation.report.distribution import distribution_of
from samples import weights, write_model


@pytest.mark.needs("matplotlib")
@pytest.mark.parametrize(("scheme", "histograms"), [("trellis3", 0), ("int4-g32-h32", 1)])
def test_a_report_is_written(command, scheme, histograms):
    write_model(Path("wide"), {"layers.0.fc.weight": weights((4, 256))})
    aq.quantize_checkpoint("wide", "out", scheme, format="anyquant")
    for number, rest in enumerate(("out", f"--schemes {scheme}")):
        result = command(f"compare wide {rest} --html {number}.html")
        assert result.code == 0, result.err
        page = Path(f"{number}.html").read_text("utf-8")
        assert "layers.0.fc" in page.replace("<wbr>", "")
        assert page.count(" levels · ") == histograms


def test_the_histogram_is_of_the_values_that_are_rounded():
    x = weights((64, 128))
    x[:, ::32] = 100  # The rotation spreads each of these over its group.
    rotated = aq.quantize(x, "int4-g32-h32", method="minmax")
    histogram = distribution_of(iter([(x, rotated)]))
    assert (histogram.clipped, sum(histogram.counts)) == (0, np.size(x))
