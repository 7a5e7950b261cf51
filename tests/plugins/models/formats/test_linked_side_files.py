"""A side file that is a link is copied only if its target belongs to the model."""

import pytest

import anyquant as aq
from samples import write_model


@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer/vocab.txt"])
@pytest.mark.parametrize(
    ("target", "is_copied"),
    [
        ("home/id_rsa", False),
        ("model/words", True),
        ("shared/vocab.txt", True),
        (f"cache/blobs/{'a1' * 20}", True),
        (".git/annex/objects/aa/SHA256E-s7--a1.txt", True),
    ],
)
def test_a_link_to_an_unrelated_file_is_listed_and_left_out(tmp_path, name, target, is_copied):
    model, out = write_model(tmp_path / "model"), tmp_path / "out"
    for path in (tmp_path / target, model / name):
        path.parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / target).write_text("hunter2")
    (model / name).unlink(missing_ok=True)
    (model / name).symlink_to(tmp_path / target)
    report = aq.quantize_checkpoint(model, out, "int8-row", method="minmax", format="anyquant")
    assert (out / name).exists() == is_copied
    assert (name in " ".join(report.notices)) != is_copied
