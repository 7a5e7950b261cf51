"""Calibration data in each format: the same documents, and no more reading than they need."""

import csv
import gzip
import io
import json
import os
import random
import sys
import tracemalloc
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

import anyquant as aq
from anyquant.common import text_files
from anyquant_plugins.models.checkpoint.plan.calibration_request import CalibrationRequest
from anyquant_plugins.models.checkpoint.plan.job import Job
from anyquant_plugins.models.data.corpus import read_corpus
from anyquant_plugins.models.policy.settings import Settings

pytestmark = pytest.mark.versions

TEXTS = ['He said "hi", twice;\tthen left.', "two\nlines\n\n", " Grüße 😀 \\u0041", "007"]
CHAT = [{"role": "user", "content": "Hi, you"}, {"role": "assistant", "content": "Grüß dich"}]
TABLES = ["jsonl", "json", "csv", "tsv", "parquet"]


def write(path, records):
    kind = path.name.split(".")[1]
    if kind == "parquet":
        pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        pq.write_table(pa.Table.from_pylist(records), buffer := io.BytesIO())
        data = buffer.getvalue()
    elif kind in ("csv", "tsv"):
        rows = csv.writer(text := io.StringIO(), delimiter="," if kind == "csv" else "\t")
        rows.writerow(records[0])
        for record in records:
            rows.writerow(json.dumps(x) if isinstance(x, list) else x for x in record.values())
        data = text.getvalue().encode()
    elif kind == "txt":
        data = " ".join(record["text"] for record in records).encode()
    else:
        data = (
            json.dumps(records) if kind == "json" else "\n".join(map(json.dumps, records))
        ).encode()
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


def documents(path):
    return list(read_corpus(path).documents)


@pytest.mark.parametrize("compressed", ["", ".gz"])
@pytest.mark.parametrize("kind", TABLES)
def test_every_format_gives_the_same_documents(tmp_path, kind, compressed):
    path = tmp_path / f"data.{kind}{compressed}"
    assert documents(write(path, [{"text": text} for text in TEXTS])) == TEXTS
    assert documents(write(path, [{"id": 1, "Text": text} for text in [None, *TEXTS]])) == TEXTS
    assert documents(write(path, [{"id": 1, "messages": CHAT}])) == [CHAT]
    assert documents(write(path, [{"question": "a", "answer": "b"}])) == ["a\nb"]


@pytest.mark.parametrize("kind", TABLES)
def test_both_replies_of_a_preference_record_are_read(tmp_path, kind):
    def read(**record):
        return documents(write(tmp_path / f"data.{kind}", [record]))

    other = [CHAT[0], {"role": "assistant", "content": "No"}]
    assert read(prompt="[a]", chosen="b", rejected="c") == ["[a]\nb", "[a]\nc"]
    assert read(chosen="b", rejected="c") == ["b", "c"]
    assert read(chosen="", rejected="c") == ["c"]
    assert read(prompt=CHAT[:1], chosen=CHAT[1:], rejected=other[1:]) == [CHAT, other]
    assert read(prompt="Hi, you", chosen=CHAT[1:], rejected=other[1:]) == [CHAT, other]
    assert read(prompt="Hi, you", chosen=CHAT, rejected=other) == [CHAT, other]
    assert read(text="", instruction="a", output="b") == ["a\nb"]


@pytest.mark.parametrize("first", ["", "1\t"])
def test_a_tsv_cell_may_start_with_a_quoted_word(tmp_path, first):
    texts = ['"Hello," she said.', '"Unclosed', "plain", '"Yes" or "no"', '"Last']
    rows = [first.replace("1", "id") + "text", *(first + text for text in texts)]
    (tmp_path / "a.tsv").write_text("\n".join(rows))
    assert documents(tmp_path / "a.tsv") == texts


@pytest.mark.parametrize("holder", [list, np.array])
def test_a_chat_as_pandas_writes_it(tmp_path, holder):
    chat = [*CHAT, {"role": "user", "content": "It's {a}\n {b}", "name": None}]
    # pandas writes a cell with str(), and holds a Parquet file's lists as NumPy arrays.
    write(tmp_path / "a.csv", [{"": 0, "messages": str(holder(chat))}])
    assert documents(tmp_path / "a.csv") == [[*CHAT, {"role": "user", "content": "It's {a}\n {b}"}]]


def test_a_windows_1252_csv_from_excel(tmp_path):
    texts = ["Größere Änderungen; geprüft", "It\u2019s “fine” for 5 €"]
    rows = f'id;text\r\n1;"{texts[0]}"\r\n2;{texts[1]}\r\n'
    (tmp_path / "a.csv").write_bytes(rows.encode("cp1252"))
    assert documents(tmp_path / "a.csv") == texts


def test_commas_between_json_records_do_not_matter(tmp_path):
    (tmp_path / "a.json").write_text('[{"text": "a"}\n{"text": "b"},]\n{"text": "c"},')
    assert documents(tmp_path / "a.json") == ["a", "b", "c"]


@pytest.mark.parametrize(
    "text",
    [
        "id;text\r\n1;a, b\r\n;\r\n2;c\r\n",
        'Exported data\n\nid, Text,\n1, "a, b",\n2, c,',
        "text\na, b\ntext\nc\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_csv_as_spreadsheets_save_it(tmp_path, text, encoding):
    (tmp_path / "data.CSV").write_bytes(text.encode(encoding))
    assert documents(tmp_path / "data.CSV") == ["a, b", "c"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", b"id,body\n1,a\n", "needs a header with a \"text\".*'id,body'"),
        ("a.csv", b"id,text\n1,a\n2,b, c\n", "line 3: .* 3 cells under 2 columns"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: .*unexpected end"),
        ("a.csv", b"messages\n[{role: user}]\n", "line 2: .*messages cell is neither JSON"),
        ("a.json", b'[{"text": "a"},\n{"text" "b"}]', "line 2 is not JSON"),
        ("a.json", b'[{"text": "a"},', "line 1 is not JSON"),
        ("a.txt.gz", gzip.compress(b"some text")[:-9], "damaged gzip file"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(aq.FileFormatError, match=message):
        read_corpus(tmp_path / name)


def test_what_keeps_parquet_from_being_read_is_named(tmp_path, monkeypatch):
    path = write(tmp_path / "a.parquet", [{"id": 1, "body": "a"}])
    with pytest.raises(aq.FileFormatError, match="but has id, body"):
        read_corpus(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(aq.FileFormatError, match="cannot be read as Parquet"):
        read_corpus(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(aq.BackendError, match="needs pyarrow; install anyquant's llm extra"):
        read_corpus(path)


@pytest.mark.parametrize("chunk", range(61, 75))
def test_json_is_read_alike_wherever_its_chunks_end(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(text_files, "_CHUNK_BYTES", chunk)
    choose = random.Random(chunk)
    texts = [
        "a" + "".join(choose.choices('ab "\\\né😀', k=choose.randrange(200))) for _ in range(40)
    ]
    records = [{"n": -1.5e-7, "text": text, "ok": False, "url": text} for text in texts]
    for kind in ("json", "jsonl"):
        corpus = read_corpus(write(tmp_path / f"a.{kind}", records))
        assert list(corpus.documents) == texts
        assert list(replace(corpus, longest=5).documents) == [text[:5] for text in texts]


@pytest.mark.parametrize(
    ("name", "count"),
    [(f"a.{kind}", 20_000) for kind in ("txt", "txt.gz", "jsonl.gz", *TABLES)]
    + [("a.jsonl", 1), ("a.json", 1)],
)
def test_a_large_file_is_not_held_in_memory(tmp_path, name, count):
    text = "some words" * (2_000_000 // count)
    path = write(tmp_path / name, [{"text": text}] * count)
    read_corpus(path)  # imports what it needs
    tracemalloc.start()
    try:
        [first] = islice(read_corpus(path).documents, 1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert first[:1000] == text[:1000]
    assert peak < 8_000_000  # the text is 20 MB


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs /dev/fd")  # noqa: PTH112
def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, b'{"text": "a"}\n')
    os.close(writing)
    corpus = read_corpus(f"/dev/fd/{reading}")
    os.close(reading)
    assert list(corpus.documents) == list(corpus.documents) == ["a"]


def test_a_run_s_identity_notices_a_change_far_into_its_data(tmp_path):
    def identity():
        request = CalibrationRequest(read_corpus(path), 32, 512)
        return Job("anyquant", False, Settings(), request).description()

    path = tmp_path / "a.txt"
    path.write_text("word " * 100_000 + "a")
    os.utime(path, (0, 0))
    before = identity()
    assert identity() == before
    path.write_text("word " * 100_000 + "b")
    assert identity() != before
