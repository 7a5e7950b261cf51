"""The codec of an IQ type. Its block is a record without the scale, which the scheme holds."""

from dataclasses import dataclass
from functools import cache

from anyquant import Float, Scheme
from anyquant.common.arrays import flatten, floats, lookup
from anyquant.extend import Array, Rounding, clamp, device_of, divide, namespace, replace
from anyquant.formats.codec import Coded
from anyquant_plugins.ggml.assembly import check_half
from anyquant_plugins.ggml.bit_moves import Moves, moved_bits, reversed_moves, stream_moves
from anyquant_plugins.ggml.fit import run
from anyquant_plugins.ggml.iq.types import RECORD, RUN, TYPES, IqType, sign_table, tables_of
from anyquant_plugins.ggml.iq.words import least_errors, nearest_words, words_of
from anyquant_plugins.ggml.shapes import reshaped

# A run's code has its signs in the lowest byte, and then the numbers of its one or two words.
_SIGN_BITS, _WORD_BITS = 8, 12


@dataclass(frozen=True)
class IqCodec:
    """Codes a record in steps, between which calibration can pass errors on.

    The steps take matrices of levels, which are values over their record's scale, and a weight for
    the squared error of each. Codes and choices are int32.
    """

    name: str
    size, run = RECORD, RUN

    @property
    def kind(self) -> IqType:
        return TYPES[self.name]

    @property
    def group(self) -> int:
        return self.kind.group

    @property
    def nbytes(self) -> int:
        return sum(width for field, width in self.kind.fields if field != "scale") // 8

    @property
    def scale_format(self) -> Float:
        """fp16 times a power of two, so that a scale has the very bits that GGUF stores."""
        return Float(5, 10, 15 - self.kind.unit, "ieee")

    def scheme(self) -> Scheme:
        return Scheme(Coded(self), (RECORD,), scale_dtype=self.scale_format)

    def encode(self, blocks: Array, weights: Array | None = None) -> Array:
        xp = namespace(blocks)
        weights = xp.ones_like(blocks) if weights is None else weights
        choices = self.choices(*(reshaped(x, (-1, self.group)) for x in (blocks, weights)))
        runs, weights = (reshaped(x, (-1, RUN)) for x in (blocks, weights))
        return self.packed(self.codes(runs, weights, self.by_runs(choices)), choices)

    def decode(self, codes: Array) -> Array:
        xp, count = namespace(codes), codes.shape[0]
        fields = {
            field: flatten(xp.astype(moved_bits((codes, reversed_moves(moves))), xp.int32))
            for field, moves in _field_moves(self.name).items()
        }
        words = reshaped(fields["low"] | fields.get("high", 0) << 8, (count * RECORD // RUN, -1))
        signs = fields["signs"] if "signs" in fields else xp.zeros_like(words[:, 0])
        levels = self._levels(words, signs, self.by_runs(fields["choice"]))
        return reshaped(levels, (count, RECORD))

    def scales(self, records: Array, stretch: float = 1.0) -> Array:
        """Return the scale of each row of values, which puts the largest level at its peak."""
        xp, top = namespace(records), float(tables_of(self.name).max()) * self._multipliers[-1]
        return self.stored(xp.max(xp.abs(records), axis=1) * (stretch / top))

    def stored(self, scales: Array) -> Array:
        """Round scales to what a record can hold."""
        check_half(scales * 2.0**-self.kind.unit, "scale")
        return self.scale_format.decode(self.scale_format.encode(scales, Rounding()))

    def choices(self, groups: Array, weights: Array) -> Array:
        """Return the multiplier, and the table, with which each row has the least error."""
        xp, tables = namespace(groups), words_of(self.name)
        x, weights = self._by_words(self._folded(groups, weights)[0], weights)
        errors = xp.concat(
            [run(least_errors, x, weights, own, self._multipliers) for own in tables]
        )
        totals = halving_sum(reshaped(errors, (errors.shape[0], groups.shape[0], -1)))
        return xp.astype(xp.argmin(totals, axis=0), xp.int32)

    def codes(self, runs: Array, weights: Array, choices: Array) -> Array:
        """Return the code of each row, given its group's choice."""
        (x, signs), tables = self._folded(runs, weights), tables_of(self.name)
        x = divide(x, self._multiplier(choices))
        if len(tables) > 1:  # The second table is the first one shifted, so the run moves instead.
            shifts = floats(tuple((tables[0, 0, 0] - tables[:, 0, 0]).tolist()), x)
            x = x + lookup(shifts, choices // self.kind.multipliers)[:, None]
        found = run(nearest_words, *self._by_words(x, weights), words_of(self.name)[0])
        words = reshaped(found, (runs.shape[0], -1))
        for at in range(words.shape[1]):
            signs = signs | words[:, at] << (_SIGN_BITS + at * _WORD_BITS)
        return signs

    def levels(self, codes: Array, choices: Array) -> Array:
        """Return a row of levels for each run's code."""
        return self._levels(self._words(codes), codes & 255, choices)

    def packed(self, codes: Array, choices: Array) -> Array:
        """Return the bytes of whole records, from their runs' codes and their groups' choices."""
        xp, words, count = namespace(codes), self._words(codes), codes.shape[0] * RUN // RECORD
        fields = {"low": words, "high": words >> 8, "signs": codes, "choice": choices}
        return moved_bits(
            *(
                (reshaped(xp.astype(fields[field] & 255, xp.uint8), (count, -1)), moves)
                for field, moves in _field_moves(self.name).items()
            )
        )

    def by_runs(self, choices: Array) -> Array:
        """Repeat each group's choice for each of its runs."""
        shape = choices.shape[0], self.group // RUN
        return reshaped(namespace(choices).broadcast_to(choices[:, None], shape), (-1,))

    @property
    def _multipliers(self) -> tuple[float, ...]:
        step = self.kind.step * 2.0**-self.kind.unit
        return tuple(step * odd for odd in range(1, 2 * self.kind.multipliers, 2))

    def _multiplier(self, choices: Array) -> Array:
        return lookup(floats(self._multipliers, choices), choices % self.kind.multipliers)[:, None]

    def _words(self, codes: Array) -> Array:
        shifts = range(_SIGN_BITS, 32, _WORD_BITS)[: RUN // tables_of(self.name).shape[2]]
        return namespace(codes).stack([codes >> at & 2**_WORD_BITS - 1 for at in shifts], axis=1)

    def _levels(self, words: Array, signs: Array, choices: Array) -> Array:
        xp, tables = namespace(words), tables_of(self.name)
        words = words + (choices // self.kind.multipliers * tables.shape[1])[:, None]
        entries = xp.take(
            floats(tables.reshape(-1, tables.shape[2]), words), flatten(words), axis=0
        )
        signs = xp.take(floats(sign_table(self.kind.width("signs")), words), signs, axis=0)
        return reshaped(entries, (-1, RUN)) * signs * self._multiplier(choices)

    def _folded(self, x: Array, weights: Array) -> tuple[Array, Array]:
        """Return runs times their signs, and the codes of those signs."""
        xp, bits, runs = namespace(x), self.kind.width("signs"), reshaped(x, (-1, RUN))
        places = xp.arange(RUN, dtype=xp.int32, device=device_of(x))
        if not bits:
            return runs, xp.zeros_like(runs[:, 0], dtype=xp.int32)
        minus = xp.astype(runs < 0, xp.int32)
        if bits < RUN:  # If the parity is odd, the value that loses least gets the wrong sign.
            cheapest = xp.argmin(xp.abs(runs) * reshaped(weights, (-1, RUN)), axis=1)
            is_cheapest = xp.astype(xp.astype(cheapest, xp.int32)[:, None] == places, xp.int32)
            minus = minus ^ is_cheapest & halving_sum(minus)[:, None]
        signs = halving_sum(minus << places) & 2**bits - 1
        return runs * xp.astype(1 - 2 * minus, xp.float32), signs

    def _by_words(self, *matrices: Array) -> list[Array]:
        return [reshaped(x, (-1, tables_of(self.name).shape[2])).T for x in matrices]


def levels_of(values: Array, scales: Array) -> Array:
    """Divide each row by its scale, which may be zero."""
    return clamp(divide(values, replace(scales, scales == 0, 1)[:, None]), -16, 16)


def halving_sum(x: Array) -> Array:
    """Sum a last axis whose length is a power of two, in the same order in every library."""
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x[..., 0]


@cache
def _field_moves(name: str) -> dict[str, Moves]:
    fields = tuple(piece for piece in TYPES[name].fields if piece[0] != "scale")
    return stream_moves(fields, dict(fields))


CODECS = {name: IqCodec(name) for name in TYPES}
