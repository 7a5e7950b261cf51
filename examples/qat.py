"""Quantization-aware training wins back what rounding to two bits loses.

A small network learns to tell three spirals apart. Run it with ``python examples/qat.py``.
"""

import copy

import torch
from torch import nn

import anyquant as aq

SCHEME = "int2-asym-g16"


def spirals(count):
    labels, radius = torch.randint(3, (count,)), 0.2 + torch.rand(count)
    angle = 6 * radius + labels * 2 * torch.pi / 3 + 0.2 * torch.randn(count)
    return 2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels


def train(model, loss_of, steps):
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(*spirals(256)).backward()
        optimizer.step()
        schedule.step()


def compare(steps=600, seed=0):
    """The accuracy on fresh points of the float model, and of three quantized ones."""
    torch.manual_seed(seed)
    teacher = nn.Sequential(
        nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)
    )
    train(teacher, lambda x, labels: nn.functional.cross_entropy(teacher(x), labels), steps)

    rounded = aq.quantize_model(copy.deepcopy(teacher), SCHEME)
    calibrated = aq.quantize_model(copy.deepcopy(teacher), SCHEME, calibration=[spirals(1024)[0]])

    student = aq.prepare_qat(copy.deepcopy(teacher), SCHEME, learn_scales=True)
    train(student, lambda x, _: aq.distillation_loss(student(x), teacher(x)), steps)
    trained = aq.convert_model(student)

    x, labels = spirals(10_000)
    models = {"float": teacher, "rounded": rounded, "calibrated": calibrated, "trained": trained}
    return {name: (m(x).argmax(1) == labels).float().mean().item() for name, m in models.items()}


if __name__ == "__main__":
    for name, accuracy in compare().items():
        print(f"{name:<11}{accuracy:.1%}")
