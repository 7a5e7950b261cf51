"""Trains a small transformer on the bytes of a text under each recipe, from the same start.

python benchmarks/fp8_training.py text.txt [--device cuda --width 2048]
"""

import argparse
import time
from dataclasses import replace
from pathlib import Path

import torch
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from transformers import LlamaConfig, LlamaForCausalLM

import anyquant as aq
from anyquant_plugins.models.frameworks.fp8_recipes import RECIPES
from cpu import head, row
from timing import processor

BATCH, LENGTH = 8, 64


def prepared(name, arguments):
    torch.manual_seed(0)
    sizes = {"hidden_size": arguments.width, "intermediate_size": 2 * arguments.width}
    config = LlamaConfig(vocab_size=256, num_hidden_layers=2, num_attention_heads=4, **sizes)
    model = LlamaForCausalLM(config).to(arguments.device)
    if name in RECIPES:
        aq.prepare_fp8(model, recipe=name)
    elif name != "float":
        config = Float8LinearConfig.from_recipe_name(name.removeprefix("torchao-"))
        config = replace(config, emulate=arguments.device == "cpu")
        convert_to_float8_training(model.model, config=config)
    return model


def saved_by_layers(model, tokens):
    """Return the bytes per token that the blocks' linear layers save for the backward pass."""

    def saved(layer, count):
        sizes, x = {}, torch.ones(count, layer.in_features, device=tokens.device).bfloat16()
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.update({id(t): t.nbytes}), id
        )
        with hooks, torch.autocast(tokens.device.type, torch.bfloat16):
            layer(x.requires_grad_())
        return sum(sizes.values())

    layers = [own for own in model.model.modules() if isinstance(own, torch.nn.Linear)]
    return sum(saved(layer, 256) - saved(layer, 128) for layer in layers) / 128


def run(name, text, arguments):
    """Return the loss on text that was kept aside, the time of a step, and the saved bytes."""
    model, generator = prepared(name, arguments), torch.Generator().manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=arguments.steps)
    cut, times = len(text) * 9 // 10, []

    def loss_on(tokens):
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=not tokens.is_cpu):
            return model(tokens, labels=tokens).loss

    for _ in range(arguments.steps):
        starts = torch.randint(cut - LENGTH, (BATCH, 1), generator=generator)
        tokens, start = (
            text[starts + torch.arange(LENGTH)].to(arguments.device),
            time.perf_counter(),
        )
        optimizer.zero_grad()
        (loss := loss_on(tokens)).backward()
        optimizer.step()
        schedule.step()
        loss.item()
        times.append(time.perf_counter() - start)
    aside = text[cut : cut + 128 * LENGTH].view(-1, LENGTH).to(arguments.device)
    with torch.no_grad():
        loss = loss_on(aside).item()
    return loss, sorted(times)[len(times) // 2], saved_by_layers(model, tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument(
        "--recipes", nargs="*", default=[*RECIPES, "torchao-tensorwise", "torchao-rowwise"]
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    text = torch.tensor(list(arguments.text.read_bytes()))
    print(f"{processor()}, {aq.get_num_threads()} threads, on {arguments.device}")
    head("recipe", "loss", "against float", "time of a step", "saved bytes against bfloat16")
    floats = run("float", text, arguments)
    row("float", f"{floats[0]:.4f}", "", f"{1000 * floats[1]:.0f} ms", "")
    for name in arguments.recipes:
        results = run(name, text, arguments)
        loss, step, saved = (ours / base for ours, base in zip(results, floats, strict=True))
        row(name, f"{results[0]:.4f}", f"{loss - 1:+.1%}", f"{step:.1f}", f"{saved:.2f}")
