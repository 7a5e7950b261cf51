"""A GGUF file takes in no unrelated file, and llama.cpp reads a chat as the source does."""

import pytest
import tokenizers

import anyquant as aq
import gguf_models
import llama_cpp

pytestmark = pytest.mark.needs("torch", "gguf", "sentencepiece", "transformers")

CHAT = "<|user|>\n{{ messages[0].content }}<|end|>\n"


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_link_is_read_only_if_its_target_belongs_to_the_model(folder, out, tmp_path, name):
    private = (folder / name).rename(tmp_path / "private")
    (folder / name).symlink_to(private)
    with pytest.raises(aq.FileFormatError, match=f"{name} is a link to an unrelated file"):
        aq.quantize_checkpoint(folder, out, "q8_0")
    assert not out.exists()
    (folder / name).unlink()
    (folder / name).symlink_to(private.rename(tmp_path / name))
    aq.quantize_checkpoint(folder, out, "q8_0")
    assert llama_cpp.metadata(out)["tokenizer.chat_template"] == gguf_models.TEMPLATE


def add_stripping_tokens(folder, template):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    stripping = [tokenizers.AddedToken(text, rstrip=True) for text in ("<|user|>", "<|end|>")]
    tokenizer.add_special_tokens(["<|endoftext|>", *stripping])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return tokenizer


@pytest.mark.llama_cpp
def test_phi_3_reads_a_chat_as_its_source_under_any_name(tmp_path, out):
    source = gguf_models.write_model(tmp_path / "checkpoint-500", "llama", "gemma")
    names = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    names.add_special_tokens(["<s>", "</s>"])
    names.save(str(source / "tokenizer.json"))
    tokenizer = add_stripping_tokens(source, CHAT)
    aq.quantize_checkpoint(source, out, "fp16")
    chat = "<|user|>\nthe harbour<|end|>\n"
    assert llama_cpp.tokenize(out, chat) == tokenizer.encode(chat).ids


@pytest.mark.parametrize("template", [CHAT, r"{{ '<|user|>\n' + messages[0].content }}"])
def test_a_chat_that_would_gain_spaces_is_refused(folder, out, template):
    add_stripping_tokens(folder, template)
    with pytest.raises(aq.CheckpointError, match=r"rstrip for <\|\w+\|>"):
        aq.quantize_checkpoint(folder, out, "q8_0")
    (folder / "chat_template.jinja").write_text("<|user|>\n{{- messages[0].content }}<|end|>")
    assert "rstrip" in " ".join(aq.quantize_checkpoint(folder, out, "q8_0").notices)
