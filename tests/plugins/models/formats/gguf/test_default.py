"""What a GGUF file gets when the user names no scheme."""

import re
from unittest.mock import Mock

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


def test_the_tokenizer_is_converted_once_in_each_run(wide_model, out, monkeypatch):
    from anyquant_plugins.models.formats.gguf import layout

    monkeypatch.setattr(layout, "add_tokenizer", counted := Mock(wraps=layout.add_tokenizer))
    for runs in (1, 2):
        aq.quantize_checkpoint(wide_model, out, "q8_0", force=True)
        assert counted.call_count == runs
