"""What a GGUF file gets when the user names no scheme."""

import re

import pytest

import anyquant as aq

pytestmark = pytest.mark.needs("torch", "gguf")


def test_the_default_is_q5_k_m_and_the_summary_offers_a_smaller_mixture(wide_model, out):
    report, named = aq.quantize_checkpoint(wide_model, out), out.with_name("named.gguf")
    aq.quantize_checkpoint(wide_model, named, "Q5_K_M")
    assert (report.scheme, report.warning) == ("q5_k_m", None)
    assert out.read_bytes() == named.read_bytes()
    scheme = re.search(r"use --scheme (\w+)\.", report.advice)[1]
    smaller = aq.quantize_checkpoint(wide_model, out.with_name("small.gguf"), scheme, dry_run=True)
    assert smaller.output_bytes < report.output_bytes
