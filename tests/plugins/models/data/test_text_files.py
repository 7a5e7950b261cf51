"""Text is read as it was written, in each encoding that people save it in."""

import pytest

import anyquant as aq
from anyquant.common.text_files import _CHUNK_BYTES, read_text

SENTENCES = [
    "The quick brown fox jumps over the lazy dog.",
    "BMW starts as a bitmap does.",
    "Größere Änderungen müssen geprüft werden.",
    "Быстрая лиса прыгает через собаку, и это всё.",
    "量化可以减小模型。 它也很快。\n第二行 在这里。",
    "# -*- coding: latin-1 -*- is how café was declared",
    '<meta charset="shift_jis"> ~{<:Ky2;S{#~} +ZeVnLIqe-',
    '<meta charset="windows-1252"> is wrong about café',
    "यह एक परीक्षण वाक्य है। मॉडल छोटा है।",
]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("sentence", SENTENCES)
def test_short_and_long_text_in_each_encoding(tmp_path, encoding, sentence):
    for text in (sentence, f"{sentence}\n" * 3000):
        (tmp_path / "a").write_text(text, encoding, newline="\r\n")
        assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize(
    ("encoding", "sentence"),
    [
        ("cp1252", "café au lait"),
        ("cp1252", "It\u2019s “fine” for 5 €"),
        ("cp1252", "Größere Änderungen müssen geprüft werden."),
        ("cp1251", "Быстрая лиса прыгает через собаку"),
        ("gbk", "量化可以减小模型。它也很快。"),
        ("cp932", "これは日本語の文章です。"),
    ],
)
def test_short_and_long_text_in_a_code_page(tmp_path, encoding, sentence):
    for text in (sentence, f"{sentence}\n" * 5000):
        (tmp_path / "a").write_text(text, encoding)
        assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize("shift", range(-4, 2))
@pytest.mark.parametrize("chunks", [1, 2, 9])
@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "😀\né"), ("utf-8", "é"), ("cp1252", "é au lait\n")]
)
def test_the_first_accent_may_come_late(tmp_path, encoding, end, chunks, shift):
    text = ("plain words " * _CHUNK_BYTES)[: chunks * _CHUNK_BYTES + shift] + end
    (tmp_path / "a").write_text(text + "\x1a", encoding, newline="\r\n")
    assert read_text(tmp_path / "a") == text


def test_a_declaration_at_the_start_does_not_decide_for_later_utf_8(tmp_path):
    text = '<meta charset="windows-1252">' + "plain words\n" * 30_000 + "café"
    (tmp_path / "a").write_text(text, "utf-8")
    assert read_text(tmp_path / "a") == text


def test_a_stray_byte_far_into_utf_8_is_located(tmp_path):
    (tmp_path / "a").write_bytes("café\n".encode() * 50_000 + b"caf\xe9 au lait")
    with pytest.raises(aq.FileFormatError, match="line 50001: byte 0xe9 is not UTF-8"):
        read_text(tmp_path / "a")


def test_a_log_with_colours_is_read_unless_it_is_full_of_control_characters(tmp_path):
    line = "\x1b[31mred\x1b[0m log\x0c\n"
    (tmp_path / "a").write_text(text := line + "plain words\n" * 50)
    assert read_text(tmp_path / "a") == text
    (tmp_path / "a").write_text(line * 10)
    with pytest.raises(aq.FileFormatError, match="binary data"):
        read_text(tmp_path / "a")
