"""No JSON file that is copied to an output keeps a path of the author's machine."""

import json

import pytest

import anyquant as aq
from samples import write_model

VOICE = {"semantic_prompt": "speaker_embeddings/anna_semantic_prompt.npy"}
TOKENS = {"vocab": [["/usr/bin", -1.0], ["../..", -2.0]], "merges": ["../ ../"], "path": 7}


@pytest.mark.parametrize(
    ("name", "saved", "copied"),
    [
        (
            "speaker_embeddings_path.json",
            {"repo_or_path": "/home/anna/bark", "anna": VOICE},
            {"repo_or_path": "bark", "anna": VOICE},
        ),
        ("speaker_embeddings_path.json", {"repo_or_path": "suno/bark"}, None),
        ("sentence_xlm-roberta_config.json", {"cache": "C:\\Users\\anna\\c"}, {"cache": "c"}),
        ("special_tokens_map.json", {"a": [{"cache_dir": "~/c"}]}, {"a": [{"cache_dir": "c"}]}),
        ("tokenizer.json", {"model": TOKENS}, None),
    ],
)
def test_paths_go_and_tokens_stay(tmp_path, name, saved, copied):
    model = write_model(tmp_path / "model")
    (model / name).write_text(json.dumps(saved))
    aq.quantize_checkpoint(model, tmp_path / "out", "int8-row", method="minmax", format="anyquant")
    assert json.loads((tmp_path / "out" / name).read_text()) == (copied or saved)
