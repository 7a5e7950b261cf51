"""Tells whether Torch is recording a graph, in which our kernels must appear as operators."""

import torch

import anyquant as aq

SAME_NOISE = "stochastic rounding would repeat its noise at each replay"


def is_recording() -> bool:
    """Return whether ``torch.compile``, ``torch.export`` or ``torch.jit.trace`` runs this call."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


# Dynamo must call this rather than trace it, because in Torch 2.10 it would always answer True.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Return whether the graph that is being recorded may be saved, and run without the model."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_for_onnx() -> bool:  # Dynamo would always answer False, so it must not trace this.
    return is_exporting() and torch.onnx.is_in_onnx_export()


def refuse_capture(x: torch.Tensor, reason: str) -> None:
    """Raise if work on ``x`` is being captured in a CUDA graph, which would replay it wrongly."""
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise aq.BackendError(f"this step cannot be captured in a CUDA graph, because {reason}")


def refuse_onnx() -> None:
    """Raise under ``torch.onnx.export``, which cannot translate our operators."""
    if is_for_onnx():
        raise aq.BackendError(
            "torch.onnx.export cannot translate anyquant's operators; use "
            'aq.export_model(model, "model.onnx", example=batch)'
        )
