"""Rounds the rows of an input to 8-bit integers inside a kernel, with the definition's bits."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from anyquant import Params, Scheme
from anyquant_backends.kernels.cpu.elements import INFINITY, MAGNITUDE
from anyquant_backends.kernels.cpu.products.program import Program
from anyquant_backends.kernels.cpu.products.registers import FLOATS, LANES, RUN, WORDS
from anyquant_backends.kernels.cpu.records import Element, element_of
from anyquant_backends.kernels.cpu.scales import ScaleRule, ideal_scale, scale_rule, stored_params
from anyquant_backends.kernels.cpu.values import FLOAT, WORD, Value, Variable


@dataclass(frozen=True, eq=False)
class InputRule:
    """What a kernel knows of its inputs' scheme when it is compiled. It hashes by identity."""

    element: Element
    scales: ScaleRule | None  # None means static params, which are arguments.


_shared_rule = cache(InputRule)


class ByteInputs(NamedTuple):
    """How a product rounds its inputs: a rule, and the arguments that ``Inputs`` reads."""

    rule: InputRule
    scale_bits: int = 0
    zero_point: int = 0


def plan_inputs(scheme: Scheme, params: Params | None) -> ByteInputs | None:
    """Plan for 8-bit integers with static ``params``, or with a float32 scale for each row."""
    element = element_of(scheme)
    if params is not None:
        zero_point = 0 if params.zero_point is None else int(params.zero_point)
        scale_bits = int(np.float32(params.scale).view(np.int32))
        return ByteInputs(_shared_rule(element, None), scale_bits, zero_point)
    rule = scale_rule(scheme)
    if rule is None or rule.rounded or rule.carry >= 0 or scheme.per_tensor:
        return None
    return ByteInputs(_shared_rule(element, rule))


class Inputs:
    """Rows of float32, one of which is open. A row that is not finite makes the program fail.

    It takes their address, their number, a scale and a zero point from the program's arguments.
    """

    def __init__(self, program: Program, rule: InputRule, columns: Value) -> None:
        self._program, self._rule, self._columns = program, rule, columns
        self._lowest, self._highest = float(rule.element.lowest), float(rule.element.highest)
        self._x, self.batch, scale, zero_point = (next(program.arguments) for _ in range(4))
        self.scale, self._zero = scale.convert(WORD).view(FLOAT), zero_point.convert(FLOAT)
        self.padded = columns.blocks_of(RUN) * RUN
        self._values = program.scratch(self.padded * 4).at()

    @property
    def unsigned_zero(self) -> Value:
        """The open row's zero point, if its levels are counted from the least one."""
        return (self._zero - self._lowest).convert(WORD)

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
            peak.value = peak.value.maximum(values.view(WORDS) & MAGNITUDE)
        with program.when(peak.value.reduce(Value.maximum) > INFINITY - 1):
            program.fail()
        if (rule := self._rule.scales) is not None:
            below, above = low.value.reduce(Value.minimum) * -1.0, high.value.reduce(Value.maximum)
            ideal = ideal_scale(rule, below, above)
            self.scale, zero = stored_params(rule, self._rule.element, ideal, below)
            self._zero = below.like(zero)

    def steps(self, column: Value) -> Value:
        """Return a vector of the open row's levels, minus their zero point."""
        steps = ((self._values + column * 4).load(FLOATS) / self.scale).nearest()
        levels = (steps + self._zero).maximum(self._lowest).minimum(self._highest)
        return (levels - self._zero).convert(WORDS)
