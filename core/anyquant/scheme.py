"""The data model: value = (decode(code) - zero_point) * scale, or decode(code) * scale + offset."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from anyquant.common.arrays import Array, Shape, summary
from anyquant.common.options import is_integer
from anyquant.errors import SchemeError, ShapeError
from anyquant.formats.floating import FP32
from anyquant.formats.integer import Int
from anyquant.formats.lookup import get_format, get_storage_format
from anyquant.formats.protocol import Format

# Wider formats span float32's range already, and scaling them could overflow.
_LARGEST_SCALED_VALUE = 2.0**32


@dataclass(frozen=True)
class Scheme:
    """An element format, the blocks that share a scale, and how the scale is stored.

    Args:
        element: the format of each value.
        block: a block's extent along the last one or two axes, where None spans the axis:
            ``(None,)`` is a row, ``(64,)`` a group, ``(128, 128)`` a tile.
        axis: instead of ``block``, one scale per index of this axis. With neither, the tensor
            has one scale.
        asymmetric: store a zero point per block. Implied by an unsigned element that has no
            fixed zero point and no offset.
        zero_point: a zero point that every block shares and that is not stored.
        scale_dtype: the scale's format, a scheme that quantizes the scales in turn, or None
            for a cast without scales.
        offset_dtype: the format or scheme of an offset per block, instead of a zero point.
    """

    element: Format
    block: tuple[int | None, ...] | None = None
    _: KW_ONLY
    axis: int | None = None
    asymmetric: bool = False
    zero_point: int | None = None
    scale_dtype: Format | Scheme | None = FP32
    offset_dtype: Format | Scheme | None = None
    # The name that it is registered under, whose own methods apply. A changed copy has none.
    preset: str = field(default="", init=False)

    def __post_init__(self) -> None:
        self._set("element", get_format(self.element))
        for name in ("scale_dtype", "offset_dtype"):
            storage = getattr(self, name)
            if isinstance(storage, Scheme) and not storage.scaled:
                self._set(name, storage.element)
            elif storage is not None and not isinstance(storage, Scheme):
                self._set(name, get_storage_format(storage))
        if not 1 <= self.element.bits <= 16:
            raise SchemeError(f"an element has 1 to 16 bits, and {self.element.name} does not")
        self._settle_blocks()
        self._settle_shift()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, each.name) for each in fields(self)))

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached: hashes differ between processes."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def as_preset(self, name: str) -> Scheme:
        """The same scheme under a preset's name."""
        named = replace(self)
        named._set("preset", name)
        return named

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _settle_blocks(self) -> None:
        if self.axis is not None:
            if not is_integer(self.axis) or self.block is not None:
                raise SchemeError(f"give an integer axis or a block, not axis={self.axis!r}")
            self._set("axis", int(self.axis))
        if self.block is None:
            return
        sizes = tuple(self.block) if isinstance(self.block, tuple | list) else (self.block,)
        if not all(size is None or (is_integer(size) and size > 0) for size in sizes):
            raise SchemeError(f"a block's sizes are positive integers or None, not {self.block}")
        while len(sizes) > 1 and sizes[0] == 1:
            sizes = sizes[1:]
        if len(sizes) not in (1, 2):
            raise SchemeError(f"a block spans the last one or two axes, not {self.block}")
        self._set("block", tuple(size and int(size) for size in sizes))

    def _settle_shift(self) -> None:
        element = self.element
        shifts = bool(self.asymmetric) + (self.zero_point is not None) + self.has_offset
        if not self.scaled:
            if shifts or not self.per_tensor:
                raise SchemeError("a cast without scales has no blocks, zero points or offsets")
            return
        if shifts > 1:
            raise SchemeError("choose one of asymmetric, zero_point and offset_dtype")
        if not 0 < element.max <= _LARGEST_SCALED_VALUE:
            raise SchemeError(f"{element.name} cannot be scaled; give scale_dtype=None")
        unsigned = isinstance(element, Int) and not element.signed
        self._set("asymmetric", bool(self.asymmetric) or (unsigned and not shifts))
        if self.zero_point is not None:
            fits = is_integer(self.zero_point) and element.min <= self.zero_point < element.max
            if not fits or not isinstance(element, Int):
                raise SchemeError(
                    f"a fixed zero point is an integer code below the largest one, "
                    f"and {self.zero_point!r} is not one for {element.name}"
                )
            self._set("zero_point", int(self.zero_point))

    @cached_property
    def scaled(self) -> bool:
        """Whether there are scales; a bare cast has none."""
        return self.scale_dtype is not None

    @cached_property
    def has_offset(self) -> bool:
        """Whether an offset is added after scaling."""
        return self.offset_dtype is not None

    @property
    def two_sided(self) -> bool:
        """Whether a block's two ends are placed independently."""
        return self.asymmetric or self.has_offset

    @property
    def per_tensor(self) -> bool:
        """Whether all values share one scale."""
        return self.block is None and self.axis is None

    @cached_property
    def tensor_scale(self) -> Scheme | None:
        """The scheme of the scales, if that puts them all under one plain float32 scale."""
        storage = self.scale_dtype
        if not isinstance(storage, Scheme) or storage.asymmetric:
            return None
        return storage if storage == Scheme(storage.element) else None

    def block_shape(self, shape: Shape) -> tuple[int | None, ...]:
        """A block's extent along every axis of ``shape``; None spans the axis."""
        rank = len(shape)
        if self.block is not None:
            return ((1,) * rank + self.block)[len(self.block) :]
        if self.axis is None:
            return (None,) * rank
        if not -rank <= self.axis < rank:
            raise ShapeError(f"{self} needs axis {self.axis}, but the shape is {tuple(shape)}")
        return tuple(1 if axis == self.axis % rank else None for axis in range(rank))

    def scale_shape(self, shape: Shape) -> Shape:
        """The number of blocks along every axis; ``()`` with one scale per tensor."""
        if self.per_tensor:
            return ()
        extents = zip(shape, self.block_shape(shape), strict=True)
        return tuple(1 if size is None else -(-length // size) for length, size in extents)

    @cached_property
    def parts(self) -> dict[str, Scheme | None]:
        """What is stored beside the codes, and in which scheme; None is plain float32."""
        storage = {
            "scale": self.scale_dtype,
            "zero_point": self.element if self.asymmetric else None,
            "offset": self.offset_dtype,
        }
        return {part: _as_scheme(kept) for part, kept in storage.items() if kept is not None}

    @property
    def name(self) -> str:
        """The scheme in the name grammar, with whatever that cannot say in brackets."""
        if self.preset:
            return self.preset
        element, name, notes = self.element, self.element.name, []
        if self.asymmetric and not (isinstance(element, Int) and not element.signed):
            name += "-asym"
        match self.block:
            case None:
                name += "" if self.axis is None else f"-ch{self.axis}"
            case (size,):
                name += "-row" if size is None else f"-g{size}"
            case sizes:
                name += "-" + "x".join(str(size or "all") for size in sizes)
        if self.zero_point is not None:
            notes.append(f"zero point {self.zero_point}")
        if self.scale_dtype is not None and self.scale_dtype != FP32:
            notes.append(f"{self.scale_dtype.name} scale")
        if self.offset_dtype is not None:
            notes.append(f"{self.offset_dtype.name} offset")
        if self.scaled == (element.name in ("fp16", "bf16")) and not notes:
            notes.append("scaled" if self.scaled else "unscaled")
        return f"{name} ({', '.join(notes)})" if notes else name

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        spelt_out = f": {replace(self).name}" if self.preset else ""
        return f"<Scheme {self.name}{spelt_out}>"


def _as_scheme(storage: Format | Scheme) -> Scheme | None:
    if isinstance(storage, Scheme):
        return storage
    return None if storage == FP32 else Scheme(storage, scale_dtype=None)


@dataclass(frozen=True, eq=False)
class Params:
    """Decoded scales, zero points and offsets: one per block, or one number for all.

    Where a scheme quantizes its scales or offsets with a scheme of their own,
    ``scale_params`` and ``offset_params`` hold that level's params.
    """

    scale: Array
    zero_point: Array | None = None
    offset: Array | None = None
    _: KW_ONLY
    scale_params: Params | None = None
    offset_params: Params | None = None

    def map(self, convert: Callable[[Array], Array]) -> Params:
        """The converted scale, zero point and offset, with the nested params as they are."""
        parts = {name: getattr(self, name) for name in ("scale", "zero_point", "offset")}
        return replace(self, **{name: convert(v) for name, v in parts.items() if v is not None})

    def inner(self, part: str) -> Params | None:
        """The params that ``part`` is itself quantized with, if any."""
        return {"scale": self.scale_params, "offset": self.offset_params}.get(part)

    def __repr__(self) -> str:
        parts = ((each.name, getattr(self, each.name)) for each in fields(self))
        shown = (
            f"{name}={part!r}" if isinstance(part, Params) else f"{name}={summary(part)}"
            for name, part in parts
            if part is not None
        )
        return f"Params({', '.join(shown)})"
