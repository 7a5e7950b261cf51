"""Gradient checkpointing and autocast change neither the gradients nor the running scales."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import anyquant as aq
from training_runs import PREPARATIONS, accumulate, assert_equal, batches, prepared, train

pytestmark = [pytest.mark.needs("torch"), pytest.mark.versions]

BOTH_MODES = pytest.mark.parametrize("reentrant", [False, True])


def assert_same_run(found, expected):
    # A parameter's gradients from several calls are summed in another order.
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours["state"], theirs["state"], rtol=1e-6, atol=1e-9)


@BOTH_MODES
@pytest.mark.parametrize("kind", PREPARATIONS)
def test_checkpointing_gives_the_gradients_and_state_of_a_plain_run(kind, reentrant):
    run = partial(checkpoint, use_reentrant=reentrant, preserve_rng_state=False)
    assert_same_run(train(prepared(kind, run), batches()), train(prepared(kind), batches()))


def in_order_of_the_forward_passes(model, parts):
    for loss in [model(x).square().sum() for x in parts]:
        loss.backward()


def twice_through_one_graph(model, parts):
    loss = model(parts[0]).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()


@BOTH_MODES
@pytest.mark.parametrize("kind", ["fp8-stochastic", "static"])
@pytest.mark.parametrize("backward", [in_order_of_the_forward_passes, twice_through_one_graph])
def test_backward_passes_may_come_in_any_order(backward, kind, reentrant):
    model = prepared(kind, partial(checkpoint, use_reentrant=reentrant))
    assert_same_run(train(model, batches(2), backward), train(prepared(kind), batches(2), backward))


@BOTH_MODES
@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_checkpoints_may_be_nested(outer, reentrant):
    def nested(block, x):
        inner = partial(checkpoint, block, use_reentrant=reentrant)
        return checkpoint(lambda x: inner(inner(x).sin()).sin(), x, use_reentrant=outer)

    plain = prepared("fp8", lambda block, x: block(block(x).sin()).sin())
    assert_same_run(train(prepared("fp8", nested), batches(2, 1)), train(plain, batches(2, 1)))


@BOTH_MODES
def test_unseeded_stochastic_rounding_is_repeated_by_a_recomputation(reentrant):
    def rounded(x, scale):
        return aq.fake_quantize(x, "int4", params=aq.Params(scale), rounding="stochastic").square()

    x, scale = torch.randn(200, requires_grad=True), torch.tensor(1.0, requires_grad=True)
    values = checkpoint(rounded, x, scale, use_reentrant=reentrant)
    values.sum().backward()
    assert torch.equal((x.grad / 2).square(), values)
    torch.testing.assert_close(scale.grad, (x.grad * (x.grad / 2 - x)).sum())
    assert not torch.equal(rounded(x, scale), values)


@BOTH_MODES
def test_what_a_checkpoint_recorded_is_freed_in_a_long_run(reentrant):
    model = prepared("static", partial(checkpoint, use_reentrant=reentrant))
    first, *others = batches(40, 1)
    accumulate(model, first)
    fingerprint = weakref.ref(model.block.once.input_quantizer.decisions._repeated[0].fingerprint)
    for parts in others:
        accumulate(model, parts)
    assert fingerprint() is None


@BOTH_MODES
@pytest.mark.parametrize("kind", ["fp8", "static"])
def test_a_recomputation_may_differ_in_its_last_bits(kind, reentrant):
    def noisy(block, x):
        factors = iter([1, 1 + 2e-7])
        return checkpoint(lambda x: block(x * next(factors)), x, use_reentrant=reentrant)

    found = train(prepared(kind, noisy), batches(2), in_order_of_the_forward_passes)
    assert_same_run(found, train(prepared(kind), batches(2), in_order_of_the_forward_passes))


def test_a_recomputation_without_an_original_is_refused():
    model = prepared("fp8", partial(checkpoint, use_reentrant=True))
    loss = model.eval()(batches()[0, 0]).sum()
    model.train()
    with pytest.raises(aq.CalibrationError, match="no call of the forward pass matches"):
        loss.backward()


@pytest.mark.needs("transformers")
@BOTH_MODES
@pytest.mark.parametrize("kind", ["fp8", "static", "learned"])
def test_transformers_gradient_checkpointing(kind, reentrant):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, use_cache=False, **sizes)

    def backward(model, parts):
        for tokens in parts:
            model(tokens, labels=tokens).loss.backward()

    runs = []
    for enabled in (True, False):
        torch.manual_seed(0)
        model = PREPARATIONS[kind](transformers.LlamaForCausalLM(config))
        if enabled:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        runs.append(train(model, torch.randint(32, (2, 2, 1, 6)), backward))
    assert_equal(*runs)


@pytest.mark.parametrize("kind", ["fp8", "static", "learned"])
def test_autocast_keeps_float32_weights_and_scales(kind):
    def backward(model, parts):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(parts[0])
        assert y.dtype == torch.bfloat16
        y.float().square().sum().backward()

    found = train(prepared(kind), batches(2, 1), backward)
    assert torch.bfloat16 not in {
        each.dtype for part in found[-1].values() for each in part.values()
    }
    exact = train(prepared(kind), batches(2, 1))[-1]["gradients"]["first.weight"]
    assert aq.error(exact, found[-1]["gradients"]["first.weight"]).sqnr_db > 15
    recomputed = prepared(kind, partial(checkpoint, use_reentrant=False))
    assert_equal(train(recomputed, batches(2, 1), backward), found)


@BOTH_MODES
@pytest.mark.parametrize("kind", ["fp8-stochastic", "static"])
@pytest.mark.parametrize("order", [list, reversed])
def test_calls_with_identical_inputs_keep_their_own_scales(order, kind, reentrant):
    def run(through):
        torch.manual_seed(0)
        layer = PREPARATIONS[kind](torch.nn.Linear(16, 16))
        small, x = batches(1)[0]
        layer(small / 4)  # The scale then grows at every call.
        x.requires_grad_()
        losses = [through(lambda x: (layer(x) + 2 * layer(x)).square().sum(), x) for _ in range(3)]
        return [
            (loss.backward(), x.grad.clone(), next(layer.parameters()).grad.clone())
            for loss in order(losses)
        ]

    recomputed = run(partial(checkpoint, use_reentrant=reentrant))
    torch.testing.assert_close(recomputed, run(lambda block, x: block(x)), rtol=1e-5, atol=1e-3)
