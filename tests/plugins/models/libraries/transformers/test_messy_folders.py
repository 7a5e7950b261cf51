"""Folders that transformers itself would not open."""

import pytest
import transformers as hf

import anyquant as aq
from tiny_models import load_float32, write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")


def test_marks_and_capitals_change_nothing_and_do_not_reach_the_output(tmp_path):
    source, text = write_language_model(tmp_path / "source"), write_text(tmp_path / "text.txt")

    def calibrated(name):
        options = {"calibration": text, "samples": 2, "seq_len": 16, "method": "gptq"}
        aq.quantize_checkpoint(source, tmp_path / name, "int4-g32", **options)
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}

    expected = calibrated("tidy")
    for path in list(source.iterdir()):
        if path.suffix == ".json":
            path.write_text(path.read_text("utf-8"), "utf-8-sig")
        path.rename(path.with_name(path.name.upper()))
    assert calibrated("out") == expected
    load_float32(tmp_path / "out")
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out")("é").input_ids == [4]

    (source / "TOKENIZER.JSON").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(aq.FileFormatError, match=r"TOKENIZER\.JSON is a Git LFS pointer"):
        calibrated("never")
