"""Loss goals, and the loss that every calibrated run reports, judged by transformers and Torch."""

import copy
import math

import pytest
import torch
import transformers as hf
from torch import nn

import anyquant as aq
from anyquant_plugins.models.checkpoint import planned_job
from anyquant_plugins.models.cli.summaries import show_report
from anyquant_plugins.models.policy.budget import Cost
from anyquant_plugins.models.policy.loss_goal import LossGoal
from samples import contents
from tiny_models import WORDS, load_float32, write_language_model, write_text

pytestmark = pytest.mark.needs("torch", "transformers")

DATA = {"samples": 8, "seq_len": 32}
WIDTHS = {"scheme": "int4-g32", "format": "anyquant"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_language_model(tmp_path_factory.mktemp("source"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Ten windows, of which calibration takes the first eight."""
    path = write_text(tmp_path_factory.mktemp("text") / "text.txt")
    path.write_text(" ".join(path.read_text("utf-8").split()[:320]), "utf-8")
    return path


def windows_in(text):
    return torch.tensor(list(map(WORDS.index, text.read_text("utf-8").split()))).view(-1, 32)


@torch.no_grad()
def divergence(source, quantized, tokens):
    p, q = (m(tokens, use_cache=True).logits[:, :-1].log_softmax(-1) for m in (source, quantized))
    return (p.exp() * (p - q)).sum(-1).mean().item()


def judged(source, out, tokens):
    aq.dequantize_checkpoint(out, floats := out.with_name(f"{out.name}-floats"))
    return divergence(load_float32(source), load_float32(floats), tokens)


@pytest.mark.parametrize(
    "options",
    [
        {"scheme": "int3-g16"},
        {"activations": "int8", "method": "smoothquant"},
        {"kv_cache": "fp8_e4m3"},
    ],
)
def test_a_calibrated_run_reports_its_loss_on_other_text(source, text, tmp_path, options, capsys):
    report = aq.quantize_checkpoint(source, tmp_path / "o", calibration=text, **DATA, **options)
    expected = divergence(load_float32(source), load_float32(tmp_path / "o"), windows_in(text)[8:])
    assert report.loss == pytest.approx(expected, rel=0.05 if len(options) > 1 else 0.02)
    assert report.recipe is None
    show_report(report)
    assert f"{report.loss:.3g}, {report.loss_remark}" in capsys.readouterr().out


def test_the_loss_covers_layers_that_calibration_does_not_reach(text, tmp_path):
    source = write_language_model(tmp_path / "source", "gpt_oss", num_local_experts=4, head_dim=16)
    report = aq.quantize_checkpoint(source, tmp_path / "o", calibration=text, **DATA, **WIDTHS)
    assert any("does not reach" in notice for notice in report.notices)
    expected = judged(source, tmp_path / "o", windows_in(text)[8:])
    assert report.loss == pytest.approx(expected, rel=0.02)


def test_a_run_without_further_samples_says_why_it_has_no_loss(source, text, tmp_path):
    report = aq.quantize_checkpoint(source, tmp_path / "a", **WIDTHS)
    assert (report.loss, report.loss_remark) == (None, None)
    data = {"calibration": text, "samples": 10, "seq_len": 32}
    report = aq.quantize_checkpoint(source, tmp_path / "b", **data, **WIDTHS)
    assert report.loss is None
    assert "lower --samples" in report.loss_remark


def test_a_looser_goal_gives_a_smaller_output_and_both_are_met(source, text, tmp_path):
    sizes = []
    for goal, samples in ((0.01, 8), (0.2, 10)):  # The second must set two of its own aside.
        out, data = tmp_path / str(samples), {"calibration": text, **DATA, "samples": samples}
        report = aq.quantize_checkpoint(source, out, max_loss=goal, **data, **WIDTHS)
        assert goal / 3 < report.loss <= goal
        assert report.loss == pytest.approx(judged(source, out, windows_in(text)[8:]), rel=0.02)
        assert "model.embed_tokens.weight" in {layer.name for layer in report.layers}
        sizes.append(report.output_bytes)
    assert sizes[1] < 0.9 * sizes[0]


def test_calibration_alone_aims_at_the_default_loss(source, text, tmp_path):
    options = {"calibration": text, "format": "compressed-tensors", **DATA}
    preview = aq.quantize_checkpoint(source, tmp_path / "o", dry_run=True, **options)
    assert preview.loss is None
    assert any("prediction" in notice for notice in preview.notices)
    assert not list(tmp_path.iterdir())
    report = aq.quantize_checkpoint(source, tmp_path / "o", **options)
    assert 0.01 < report.loss <= 0.03
    assert report.recipe


def test_the_default_goal_of_embeddings_is_their_own_good_loss(text, tmp_path):
    encoder = write_language_model(tmp_path / "encoder", "bert", hf.AutoModel)
    options = {"calibration": text, "format": "anyquant", **DATA}
    for name, goal in {"default": {}, "given": {"max_loss": 0.01}}.items():
        assert aq.quantize_checkpoint(encoder, tmp_path / name, **goal, **options).loss <= 0.01
    assert contents(tmp_path / "default") == contents(tmp_path / "given")


@pytest.mark.parametrize("names", [("logits", "embeds"), ("embeds", "logits")])
def test_a_model_s_default_goal_is_the_strictest_of_its_outputs(names, monkeypatch):
    class Both(nn.Sequential):
        def forward(self, x):
            return dict.fromkeys(names, super().forward(x))

    goals, meet = [], LossGoal.meet
    monkeypatch.setattr(LossGoal, "meet", lambda g, f: goals.append(g.max_loss) or meet(g, f))
    aq.quantize_model(Both(nn.Linear(64, 64)), calibration=list(torch.randn(3, 99, 64)))
    assert goals == [0.01]


def test_bits_for_gguf_are_refused_before_the_model_runs(source, text, tmp_path):
    with pytest.raises(aq.OptionError, match="give --size"):
        aq.quantize_checkpoint(source, tmp_path / "o.gguf", bits=4, calibration=text, dry_run=True)


def test_a_language_model_writes_its_own_text_and_no_other_does(source, tmp_path):
    assert aq.quantize_checkpoint(source, tmp_path / "o", max_loss=0.1, **DATA, **WIDTHS).loss < 0.1
    encoder = write_language_model(tmp_path / "encoder", "bert", hf.AutoModel)
    with pytest.raises(aq.CheckpointError, match="a file of text"):
        aq.quantize_checkpoint(encoder, tmp_path / "p", max_loss=0.1, **DATA, **WIDTHS)


def test_a_goal_that_cannot_be_met_publishes_nothing(source, text, tmp_path):
    with pytest.raises(aq.CalibrationError, match=r"the best loss found is \d"):
        aq.quantize_checkpoint(
            source, tmp_path / "o", max_loss=1e-12, calibration=text, **DATA, **WIDTHS
        )
    assert not list(tmp_path.iterdir())


def test_an_interrupted_search_resumes_to_the_same_bytes(source, text, tmp_path, monkeypatch):
    options = {"max_loss": 0.05, "calibration": text, **DATA, **WIDTHS}
    whole = aq.quantize_checkpoint(source, tmp_path / "a", **options)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(planned_job.Writer, "write", interrupt)
        with pytest.raises(KeyboardInterrupt):
            aq.quantize_checkpoint(source, tmp_path / "b", **options)
    resumed = aq.quantize_checkpoint(source, tmp_path / "b", **options)
    assert any("interrupted" in notice for notice in resumed.notices)
    assert resumed.loss == whole.loss
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_loss": 0}, "a positive number"),
        ({"max_loss": math.nan}, "a positive number"),
        ({"max_loss": 0.1, "size": "1MB"}, "two budgets"),
        ({"max_loss": 0.1, "bits": 4}, "two budgets"),
    ],
)
def test_a_bad_goal_is_refused_at_once(tmp_path, options, message):
    with pytest.raises(aq.OptionError, match=message):
        aq.quantize_checkpoint("unopened", tmp_path / "o", **options)


def test_a_language_model_in_memory_meets_its_goal(source, text):
    original, windows = load_float32(source), windows_in(text)
    model = copy.deepcopy(original)
    assert aq.quantize_model(model, max_loss=0.05, calibration=windows.split(2)) is model
    assert 0.05 / 3 < divergence(original, model, windows[8:]) <= 0.05 * 1.05
    assert torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    assert not torch.equal(model.lm_head.weight, original.lm_head.weight)


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(8, 32, 4), nn.Flatten(), nn.Linear(128, 64), nn.Linear(64, 32))
    return model, list(torch.randn(5, 256, 8, 7))


@pytest.mark.parametrize(
    ("options", "goal"),
    [({}, 0.03), ({"max_loss": 0.002, "activations": "int8", "ignore": "3"}, 0.002)],
)
@torch.no_grad()
def test_any_module_meets_a_relative_squared_error(options, goal):
    (model, batches), fresh = network(), torch.randn(1024, 8, 7)
    expected = model(fresh)
    aq.quantize_model(model, calibration=batches, **options)
    assert (
        goal / 3 < (model(fresh) - expected).square().sum() / expected.square().sum() < 1.2 * goal
    )


def test_a_model_in_memory_stays_as_it_was_if_its_goal_fails():
    model, batches = network()
    before = model(batches[0])
    with pytest.raises(aq.CalibrationError, match="the best loss found"):
        aq.quantize_model(model, max_loss=1e-14, calibration=batches)
    with pytest.raises(aq.CalibrationError, match="two batches"):
        aq.quantize_model(model, max_loss=0.1, calibration=batches[:1])
    with pytest.raises(aq.CalibrationError, match="pass calibration="):
        aq.quantize_model(model, max_loss=0.1)
    assert torch.equal(model(batches[0]), before)


@pytest.mark.parametrize("factor", [0.02, 0.3, 1, 3, 50])
def test_one_correction_finds_nearly_the_smallest_size(factor):
    schemes = [aq.get_scheme(f"int{bits}-row") for bits in range(2, 9)]
    costs = {
        str(n): {own: Cost(1000 * own.element.bits, n / 4**own.element.bits) for own in schemes}
        for n in range(1, 41)
    }
    groups, tried = {(name,): schemes for name in costs}, []

    def attempt(choice):
        size, loss = map(sum, zip(*(costs[name][own] for name, own in choice.items()), strict=True))
        tried.append(loss)
        return loss, (size, loss)

    size, loss = LossGoal(groups, costs, 0.8, factor).meet(attempt)
    assert len(tried) <= 2
    assert loss <= 0.8
    # With any real number of bits, each layer would have an equal share of the loss.
    assert size < 1.06 * sum(1000 * math.log(n / (0.8 / 40), 4) for n in range(1, 41))
