"""A GGUF output spares its inputs, replaces its earlier parts, and names no local path."""

import gguf
import numpy as np
import pytest

import anyquant as aq
import gguf_models
import llama_cpp
from lora_files import write_adapter
from samples import contents

pytestmark = pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers")

SPLIT = {"shard_size": 300_000}


def ggufs(folder):
    return sorted(path.name for path in folder.glob("*.gguf"))


def write_gguf(path, strings, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    for key, text in strings.items():
        writer.add_string(key, text)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("case", ["another part", "a link to one", "the same parts"])
def test_no_part_of_the_source_is_replaced(folder, tmp_path, case):
    (home := tmp_path / "home").mkdir()
    first = aq.quantize_checkpoint(folder, home / "m.gguf", "fp16", shard_size=1).output
    (link := tmp_path / "link.gguf").symlink_to(second := home / ggufs(home)[1])
    before = contents(home)
    output = {"another part": second, "a link to one": link}.get(case, home / "m.gguf")
    options = {"shard_size": 1} if case == "the same parts" else {}
    with pytest.raises(aq.OptionError, match="is an input"):
        aq.quantize_checkpoint(first, output, "q8_0", force=True, **options)
    assert contents(home) == before


def test_the_parts_of_the_source_are_not_taken_for_stale_ones(folder, out):
    first = aq.quantize_checkpoint(folder, out, "fp16", **SPLIT).output
    parts = ggufs(out.parent)
    aq.quantize_checkpoint(first, out, "q8_0", force=True)
    assert ggufs(out.parent) == [*parts, out.name]


def test_the_importance_matrix_is_not_replaced(folder, out):
    sums, counts = np.ones((1, 256), np.float32), np.ones((1, 1), np.float32)
    parts = {"in_sum2": sums, "counts": counts}
    tensors = {f"blk.{n}.attn_q.weight.{part}": parts[part] for n in (0, 1) for part in parts}
    before = write_gguf(out, {"general.type": "imatrix"}, tensors).read_bytes()
    with pytest.raises(aq.OptionError, match="is an input"):
        aq.quantize_checkpoint(folder, out, "q4_k", imatrix=out, force=True)
    assert out.read_bytes() == before


def test_force_removes_our_earlier_files(folder, out):
    for options in ({}, {"shard_size": 1}, SPLIT, {}):
        aq.quantize_checkpoint(folder, out, "fp16", force=True, **options)
        names = ggufs(out.parent)
        parts = [f"out-{n + 1:05}-of-{len(names):05}.gguf" for n in range(len(names))]
        assert names == (parts if options else [out.name])


def test_other_files_are_kept_and_named(folder, out):
    write_gguf(out, {}, {"w": np.ones(32, np.float32)})
    notices = aq.quantize_checkpoint(folder, out, "fp16", force=True, **SPLIT).notices
    assert "Kept out.gguf, which this run did not write." in notices
    out.unlink()
    parts = ggufs(out.parent)
    notices = aq.quantize_checkpoint(folder, out, "fp16").notices
    assert ggufs(out.parent) == [*parts, out.name]
    assert any(notice.startswith(f"Kept {parts[0]}") for notice in notices)


def test_an_adapter_with_a_tokenizer_keeps_the_card_but_for_its_paths(folder, out, tmp_path):
    card = "license: mit\nmodel_name: Keeper\nbase_model: /home/ada/base\ntags: ['b:/home/ada/c']"
    (folder / "README.md").write_text(f"---\n{card}\n---\n")
    adapter = write_adapter(tmp_path / "adapter", {"model.layers.0.self_attn.q_proj": (256, 256)})
    gguf_models.write_byte_level(adapter, "smollm")
    aq.quantize_checkpoint(folder, out, "fp16", adapter=adapter)
    metadata = llama_cpp.metadata(out)
    assert (metadata["general.name"], metadata["general.license"]) == ("Keeper", "mit")
    assert b"/home/ada" not in out.read_bytes()


def test_the_paths_in_a_gguf_source_are_dropped(out, tmp_path):
    strings = {"quantize.imatrix.file": "/home/ada/m.dat", "general.url": "https://a.org/b/c"}
    tensors = {"blk.0.attn_q.weight": np.ones((32, 32), np.float32)}
    aq.quantize_checkpoint(write_gguf(tmp_path / "float.gguf", strings, tensors), out, "q8_0")
    assert b"/home/ada" not in out.read_bytes()
    assert llama_cpp.metadata(out)["general.url"] == "https://a.org/b/c"
