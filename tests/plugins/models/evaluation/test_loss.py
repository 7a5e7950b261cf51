"""The loss and its figures are those that Torch and NumPy compute."""

import math

import numpy as np
import pytest
import torch

import anyquant as aq
from anyquant_plugins.models.evaluation import loss
from anyquant_plugins.models.evaluation.loss import COSINE, KL, Outputs, in_words, loss_of

pytestmark = pytest.mark.needs("torch")

NAMES = ["logits", "sentence_embedding", "sample"]


def measured(name, expected, actual):
    return loss_of([Outputs({name: np.float32(expected)}, {name: np.float32(actual)})])


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor], ids=["numpy", "torch"])
def test_each_loss_is_the_one_that_torch_computes(convert, monkeypatch):
    monkeypatch.setattr(loss, "_VALUES_AT_ONCE", 100)
    torch.manual_seed(0)
    a, b = torch.randn(2, 3, 90, 7)
    p, q = (torch.distributions.Categorical(logits=x) for x in (a, b))
    rows = (
        torch.distributions.kl_divergence(p, q),
        1 - torch.cosine_similarity(a, b, -1),
        (a - b).square().sum(-1) / a.square().sum(-1).mean(),
    )
    for name, own in zip(NAMES, rows, strict=True):
        pairs = zip(map(convert, a), map(convert, b), strict=True)
        result = loss_of(Outputs({name: x}, {name: y}) for x, y in pairs)
        p99 = np.percentile(own.numpy(), 99, method="inverted_cdf")
        expected = (270, own.mean().item(), p99)
        assert (result.count, result.mean, result.p99) == pytest.approx(expected, rel=1e-5)


def test_the_figures_of_logits(monkeypatch):
    monkeypatch.setattr(loss, "_VALUES_AT_ONCE", 100)
    torch.manual_seed(0)
    (a, b), targets = torch.randn(2, 50, 7), torch.randint(7, (50,))
    figures = loss_of([Outputs({"logits": a}, {"logits": b}, targets.tolist())]).figures
    assert figures["top1"] == pytest.approx((a.argmax(1) == b.argmax(1)).float().mean().item())
    for name, logits in {"source_perplexity": a, "perplexity": b}.items():
        entropy = torch.nn.functional.cross_entropy(logits, targets)
        assert figures[name] == pytest.approx(entropy.exp().item(), rel=1e-5)


def test_masked_logits_add_nothing_to_the_divergence():
    masked = measured("logits", [[0, 1, -math.inf]], [[0, 2, -math.inf]])
    assert masked.mean == pytest.approx(measured("logits", [[0, 1]], [[0, 2]]).mean)


@pytest.mark.parametrize("name", NAMES)
def test_an_output_that_is_not_finite_never_passes(name):
    assert measured(name, [[1, 2], [3, 4]], [[1, 2], [3, math.nan]]).mean == math.inf
    with pytest.raises(aq.NonFiniteError, match="source model gives no finite output"):
        measured(name, [[math.nan] * 2], [[1, 2]])
    with pytest.raises(aq.CheckpointError, match=r"shape \(1, 2\), and the output's \(1, 3\)"):
        measured(name, [[1, 2]], [[1, 2, 3]])


@pytest.mark.parametrize("name", NAMES[1:])
def test_zeros_and_extreme_scales(name):
    a, b = np.float32([[1, 2]]), np.float32([[2, 1]])
    assert measured(name, 0 * a, 0 * a).mean == 0
    assert measured(name, a, 0 * a).mean == pytest.approx(1)
    for scale in (1e-25, 1e25):
        assert measured(name, a * scale, b * scale).mean == pytest.approx(measured(name, a, b).mean)


def test_boxes_count_beside_logits_and_inner_outputs_do_not():
    # The first box moves by half its width. The second query finds no object.
    logits, boxes = np.float32([[40, 0], [0, 40]]), np.float32([[0.5, 0.5, 0.2, 0.4]] * 2)
    moved = boxes + np.float32([[0.1, 0, 0, 0], [0, 0.01, 0, 0]])
    expected = {"logits": logits, "pred_boxes": boxes, "last_hidden_state": boxes}
    actual = {"logits": logits, "pred_boxes": moved, "last_hidden_state": -boxes}
    result = loss_of([Outputs(expected, actual)])
    assert result.output == "pred_boxes"
    assert result.figures == pytest.approx({"kl": 0, "top1": 1, "box_iou": 1 / 3})


def test_the_words_follow_the_limits_of_each_measure():
    assert len({in_words(x, KL) for x in (0.001, 0.03, 0.05, 0.3, 0.31)}) == 5
    assert in_words(0.2, COSINE) == in_words(math.nan) == "the model is ruined"
