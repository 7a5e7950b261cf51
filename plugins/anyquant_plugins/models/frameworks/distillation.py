"""The knowledge distillation loss, which trains a student to match a teacher's predictions."""

import math

from anyquant.common.arrays import Array, float_dtype_name, namespace
from anyquant.common.options import check_number
from anyquant.dispatch.lookup import beside
from anyquant.errors import ShapeError


def distillation_loss(student: Array, teacher: Array, *, temperature: float = 1.0) -> Array:
    """Return the mean of KL(teacher || student) over the positions, times ``temperature**2``.

    ``student`` and ``teacher`` are logits of the same shape, with the classes along the last axis.
    Both are divided by ``temperature`` before the softmax. To leave padding out, index both, as in
    ``logits[mask]``. No gradient reaches the teacher.
    """
    check_number("temperature", temperature, lambda t: 0 < t < math.inf, "a positive number")
    xp, shape = namespace(student), tuple(student.shape)
    teacher = beside(teacher, student)
    if shape != tuple(teacher.shape) or not shape or 0 in shape:
        raise ShapeError(
            f"the student's logits have shape {shape} and the teacher's {tuple(teacher.shape)}; "
            "the shapes must be equal, and not empty"
        )
    ours, target = (_log_softmax(logits, temperature) for logits in (student, teacher))
    weights = xp.exp(target)
    # A class with zero probability in both models would give infinity minus infinity.
    gaps = xp.where(weights == 0, xp.zeros_like(ours), target - ours)
    return xp.mean(xp.sum(weights * gaps, axis=-1)) * temperature**2


def _log_softmax(logits: Array, temperature: float) -> Array:
    xp = namespace(logits)
    float_dtype_name(logits.dtype)
    logits = xp.astype(logits, xp.float32) / temperature
    logits = logits - xp.max(logits, axis=-1, keepdims=True)
    return logits - xp.log(xp.sum(xp.exp(logits), axis=-1, keepdims=True))
