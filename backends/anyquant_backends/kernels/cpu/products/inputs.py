"""Rounds the rows of an input to 8-bit integers inside a kernel, with the definition's bits."""

from typing import NamedTuple

import numpy as np

from anyquant import Params, Scheme
from anyquant_backends.kernels.cpu.elements import INFINITY
from anyquant_backends.kernels.cpu.products.program import Program, Variable
from anyquant_backends.kernels.cpu.products.values import (
    FLOAT,
    FLOATS,
    LANES,
    RUN,
    WORD,
    WORDS,
    Value,
)
from anyquant_backends.kernels.cpu.scales import scale_rule

_MAGNITUDE = 0x7FFFFFFF


class Fit(NamedTuple):
    """The fields of ``ScaleRule`` by which a row's params follow from its range."""

    below: float
    above: float
    half_span: float
    fixed_zero: float
    smallest: float


class InputRule(NamedTuple):
    """What a kernel knows of its inputs' scheme when it is compiled."""

    least: float
    most: float
    fit: Fit | None  # None means static params, which are arguments.


class ByteInputs(NamedTuple):
    """How a product rounds its inputs: a rule, and the arguments that ``Inputs`` reads."""

    rule: InputRule
    scale_bits: int = 0
    zero_point: int = 0


def plan_inputs(scheme: Scheme, params: Params | None) -> ByteInputs | None:
    """Plan for 8-bit integers with static ``params``, or with a float32 scale for each row."""
    ends = float(scheme.element.min), float(scheme.element.max)
    if params is not None:
        zero_point = 0 if params.zero_point is None else int(params.zero_point)
        scale_bits = int(np.float32(params.scale).view(np.int32))
        return ByteInputs(InputRule(*ends, None), scale_bits, zero_point)
    rule = scale_rule(scheme)
    if rule is None or rule.rounded or rule.carry >= 0 or scheme.per_tensor:
        return None
    return ByteInputs(InputRule(*ends, Fit(*(float(getattr(rule, name)) for name in Fit._fields))))


class Inputs:
    """Rows of float32, one of which is open. A row that is not finite makes the program fail.

    It takes their address, their number, a scale and a zero point from the program's arguments.
    """

    def __init__(self, program: Program, rule: InputRule, columns: Value) -> None:
        self._program, self._rule, self._columns = program, rule, columns
        self._x, self.batch, scale, zero_point = (next(program.arguments) for _ in range(4))
        self.scale, self._zero = scale.convert(WORD).view(FLOAT), zero_point.convert(FLOAT)
        self.padded = columns.blocks_of(RUN) * RUN
        self._values = program.scratch(self.padded * 4).at()

    @property
    def unsigned_zero(self) -> Value:
        """The open row's zero point, if its levels are counted from the least one."""
        return (self._zero - self._rule.least).convert(WORD)

    def open(self, line: Value) -> None:
        """Copy a row, padded with zeros, and set its params. A line past the end is the last."""
        program, zeros = self._program, self._program.constant(FLOATS, 0.0)
        for offset in range(0, RUN, LANES):
            (self._values + (self.padded - RUN + offset) * 4).store(zeros)
        size = self._columns * 4
        program.copy(self._values, self._x + line.minimum(self.batch - 1) * size, size)
        low, high, peak = Variable(zeros), Variable(zeros), Variable(zeros.view(WORDS))
        for column in program.range(0, self.padded, LANES):
            values = (self._values + column * 4).load(FLOATS)
            low.value, high.value = low.value.minimum(values), high.value.maximum(values)
            peak.value = peak.value.maximum(values.view(WORDS) & _MAGNITUDE)
        with program.when(peak.value.reduce(Value.maximum) > INFINITY - 1):
            program.fail()
        if self._rule.fit is not None:
            below = low.value.reduce(Value.minimum) * -1.0
            self._fit(self._rule.fit, below, high.value.reduce(Value.maximum))

    def steps(self, column: Value) -> Value:
        """Return a vector of the open row's levels, minus their zero point."""
        steps = ((self._values + column * 4).load(FLOATS) / self.scale).nearest()
        return (self._clamped(steps + self._zero) - self._zero).convert(WORDS)

    def _fit(self, fit: Fit, below: Value, above: Value) -> None:
        if fit.half_span:
            self.scale = ((above * 0.5 + below * 0.5) / fit.half_span).maximum(fit.smallest)
            self._zero = self._clamped((below / self.scale + self._rule.least).nearest())
        else:
            self.scale = (above / fit.above).maximum(below / fit.below).maximum(fit.smallest)
            self._zero = below.like(fit.fixed_zero)

    def _clamped(self, levels: Value) -> Value:
        return levels.maximum(self._rule.least).minimum(self._rule.most)
