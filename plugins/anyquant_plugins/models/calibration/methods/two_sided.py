"""Error feedback between rows, by the Hessian of the outputs (after YAQA, Tseng et al., 2025).

The rows are rounded in a few groups, the most sensitive first. Each group's error is passed on to
the later rows, which can cancel the part of it that the rest of the model would notice.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import anyquant as aq
from anyquant.common.arrays import Array, namespace
from anyquant_plugins.models.calibration.methods.factor import factorize


def by_row_groups(
    weight: Array,
    hessians: Sequence[Array],
    count: int,
    damping: float,
    solve: Callable[[Array], aq.QuantizedTensor],
) -> aq.QuantizedTensor:
    """Quantize ``weight`` in ``count`` calls of ``solve``, each on some rows of every block."""
    xp, blocks, start = namespace(weight), [], 0
    for hessian in hessians:
        if (factor := factorize(hessian, damping, [])) is None:
            return solve(weight)
        rows, start = factor.order + start, start + hessian.shape[0]
        cuts = [hessian.shape[0] * step // count for step in range(count + 1)]
        parts = [slice(*ends) for ends in pairwise(cuts)]
        blocks.append((rows, parts, factor.feedback))
    errors, solved, order = xp.zeros_like(weight), [], []
    for step in range(count):
        wanted = []
        for rows, parts, feedback in blocks:
            part = parts[step]
            passed = feedback[: part.start, part] @ xp.linalg.inv(feedback[part, part])
            wanted.append(weight[rows[part]] + passed.T @ errors[rows[: part.start]])
        chosen = xp.concat([rows[parts[step]] for rows, parts, _ in blocks])
        if chosen.shape[0]:
            solved.append(solve(xp.concat(wanted)))
            order.append(chosen)
            errors[chosen] = weight[chosen] - solved[-1].dequantize("float32")
    q: aq.QuantizedTensor = aq.concat(solved)[xp.argsort(xp.concat(order))]
    return q
