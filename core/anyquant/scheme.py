"""``Scheme`` describes how a tensor is quantized, and ``Params`` holds its scales.

A value is ``(decode(code) - zero_point) * scale``, or ``decode(code) * scale + offset``.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from anyquant.common.arrays import Array, Shape, summary
from anyquant.common.options import is_integer
from anyquant.errors import SchemeError, ShapeError
from anyquant.formats.codec import Codec, Coded
from anyquant.formats.floating import FP32
from anyquant.formats.integer import Int
from anyquant.formats.lookup import get_format, get_storage_format, is_codec
from anyquant.formats.protocol import Format, working_max
from anyquant.formats.transform import Transform, suffix_of

# Wider formats span float32's range already, and scaling them could overflow.
_LARGEST_SCALED_VALUE = 2.0**32


@dataclass(frozen=True)
class Scheme:
    """How a tensor is quantized: the format of its values, and the blocks that share a scale.

    Most schemes have a name; see ``get_scheme``. Build one directly for anything else.

    Args:
        element: the format of each value, or a codec for blocks of them.
        block: the block size along the last one or two axes, where None means the whole axis.
            ``(None,)`` is a row, ``(64,)`` is a group and ``(128, 128)`` is a tile.
        axis: gives one scale per index of this axis (per channel), instead of ``block``. With
            neither, the tensor has one scale.
        asymmetric: whether to store a zero point per block. It is implied by an unsigned element
            that has no fixed zero point and no offset.
        zero_point: a fixed zero point, which all blocks share and which is not stored.
        scale_dtype: the format of the scales, a scheme that quantizes the scales in turn (double
            quantization), or None for a cast without scales.
        offset_dtype: the format or scheme of an offset per block, used instead of a zero point.
        transform: a transform, such as a rotation, that quantizing applies and decoding undoes.
            The codes and scales are those of the transformed values.
        run_axis: the axis along which a transform's runs and a codec's blocks lie. It is -1, or -2
            in a transposed matrix.

    Attributes:
        preset: the name that the scheme is registered under, or ``""``. It selects the preset's
            own methods. A copy made with ``dataclasses.replace`` has none.

    Raises:
        SchemeError: a format is unknown, or the arguments are invalid or contradict each other.

    Examples:
        >>> import anyquant as aq
        >>> scheme = aq.Scheme(aq.Int(4), (64,), asymmetric=True)
        >>> scheme == aq.get_scheme("int4-asym-g64")
        True
        >>> scheme.scale_shape((32, 256))
        (32, 4)
    """

    element: Format
    block: tuple[int | None, ...] | None = None
    _: KW_ONLY
    axis: int | None = None
    asymmetric: bool = False
    zero_point: int | None = None
    scale_dtype: Format | Scheme | None = FP32
    offset_dtype: Format | Scheme | None = None
    transform: Transform | None = None
    run_axis: int = -1
    preset: str = field(default="", init=False)

    def __post_init__(self) -> None:
        element: Any = self.element
        self._set("element", Coded(element) if is_codec(element) else get_format(element))
        for name in ("scale_dtype", "offset_dtype"):
            storage = getattr(self, name)
            if isinstance(storage, Scheme) and not storage.scaled:
                self._set(name, storage.element)
            elif storage is not None and not isinstance(storage, Scheme):
                self._set(name, get_storage_format(storage))
        if self.codec is None and not 1 <= self.element.bits <= 16:
            raise SchemeError(f"{self.element.name} cannot be an element, which has 1 to 16 bits")
        self._normalize_blocks()
        self._normalize_zero_point()
        self._check_runs()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, key.name) for key in fields(self)))

    def __getstate__(self) -> dict[str, Any]:
        """Leave cached values out of pickles, because hashes differ between processes."""
        return {key.name: getattr(self, key.name) for key in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Check an unpickled scheme as a new one is checked, because kernels trust it."""
        vars(self).update((key.name, state[key.name]) for key in fields(self) if key.name in state)
        self.__post_init__()

    def as_preset(self, name: str) -> Scheme:
        """Return a copy of the scheme whose ``preset`` is ``name``."""
        named = replace(self)
        named._set("preset", name)
        return named

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _normalize_blocks(self) -> None:
        if self.axis is not None:
            if not is_integer(self.axis) or self.block is not None:
                raise SchemeError(f"give either an integer axis or a block; got axis={self.axis!r}")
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

    def _normalize_zero_point(self) -> None:
        element = self.element
        shifts = bool(self.asymmetric) + (self.zero_point is not None) + self.has_offset
        if not self.scaled:
            if shifts or not self.per_tensor:
                raise SchemeError("a cast without scales has no blocks, zero points or offsets")
            return
        if shifts and (self.codec or working_max(element)):
            raise SchemeError(f"{element.name} is centred on zero; drop the zero point or offset")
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

    def _check_runs(self) -> None:
        if self.transform is not None and not isinstance(self.transform, Transform):
            raise SchemeError(f"expected a Transform, got {self.transform!r}")
        axes = (-1, -2) if self.has_runs else (-1,)
        if not is_integer(self.run_axis) or self.run_axis not in axes:
            raise SchemeError("run_axis is -1, or with a transform or a codec also -2")
        self._set("run_axis", int(self.run_axis))
        for storage in (self.scale_dtype, self.offset_dtype):
            if isinstance(storage, Coded) or (isinstance(storage, Scheme) and storage.has_runs):
                raise SchemeError(f"scales and offsets cannot be stored in {storage.name}")
        group = ((1, *self.block) if self.block else (None, None))[self.run_axis]
        if self.codec and group and group % self.codec.size:
            raise SchemeError(
                f"{self.codec.name} codes blocks of {self.codec.size} values, which must share a "
                f"scale, so a group cannot have {group}"
            )

    @property
    def codec(self) -> Codec | None:
        """The codec, if the scheme codes whole blocks instead of single values."""
        return self.element.codec if isinstance(self.element, Coded) else None

    @cached_property
    def has_runs(self) -> bool:
        """Whether a transform or a codec ties values together along ``run_axis``."""
        return self.transform is not None or self.codec is not None

    @cached_property
    def plain(self) -> Scheme:
        """The scheme without its transform. It describes the transformed values."""
        if self.transform is None:
            return self
        plain = replace(self, transform=None, run_axis=self.run_axis if self.codec else -1)
        return plain.as_preset(self.preset.removesuffix(suffix_of(self.transform)))

    def with_transform(self, transform: Transform) -> Scheme:
        """Return the scheme with this transform in place of its own. A preset keeps its methods."""
        preset = self.plain.preset and self.plain.preset + suffix_of(transform)
        return replace(self, transform=transform).as_preset(preset)

    def run_length(self, width: int) -> int:
        """Return the fewest values of a row of ``width`` that can be decoded without the others."""
        transformed = (self.transform.size or width or 1) if self.transform else 1
        return math.lcm(transformed, self.codec.size if self.codec else 1)

    def check_shape(self, shape: Shape) -> None:
        """Raise ``ShapeError`` unless a tensor of this shape can be quantized to the scheme."""
        extents = self.block_shape(shape)
        if not self.has_runs:
            return
        if len(shape) < -self.run_axis:
            raise ShapeError(f"{self} works on runs of values, which shape {tuple(shape)} lacks")
        width, transform, codec = shape[self.run_axis], self.transform, self.codec
        if codec and width % codec.size:
            raise ShapeError(
                f"{codec.name} codes blocks of {codec.size} values, which do not divide the width "
                f"{width}; choose another scheme"
            )
        if codec and (extents[self.run_axis] or 0) % codec.size:
            raise ShapeError(f"in shape {tuple(shape)}, {self} has several scales in one block")
        if transform and width % (transform.size or 1):
            fitting = math.gcd(width, transform.size or 1)
            remedy = f"; -{transform.name}{fitting} fits" if fitting > 1 else ""
            raise ShapeError(
                f"{self} transforms runs of {transform.size} values, which do not divide the "
                f"width {width}{remedy}"
            )

    def code_shape(self, shape: Shape) -> Shape:
        """Return the shape of a tensor's codes. A codec's are the bytes of its blocks."""
        lengths = list(shape)
        if self.codec is not None:
            lengths[self.run_axis] = shape[self.run_axis] // self.codec.size * self.codec.nbytes
        return tuple(lengths)

    @cached_property
    def scaled(self) -> bool:
        """Whether the scheme has scales. A plain cast has none."""
        return self.scale_dtype is not None

    @cached_property
    def has_offset(self) -> bool:
        """Whether an offset is added after scaling."""
        return self.offset_dtype is not None

    @property
    def two_sided(self) -> bool:
        """Whether blocks have a zero point or an offset of their own, to fit both min and max."""
        return self.asymmetric or self.has_offset

    @property
    def per_tensor(self) -> bool:
        """Whether all values share one scale."""
        return self.block is None and self.axis is None

    @cached_property
    def tensor_scale(self) -> Scheme | None:
        """The scheme of the block scales, if they share one float32 scale per tensor; else None."""
        storage = self.scale_dtype
        if not isinstance(storage, Scheme) or storage.asymmetric:
            return None
        return storage if storage == Scheme(storage.element) else None

    def block_shape(self, shape: Shape) -> tuple[int | None, ...]:
        """Return the block size along each axis of ``shape``. None means the whole axis."""
        rank = len(shape)
        if self.block is not None:
            return ((1,) * rank + self.block)[len(self.block) :]
        if self.axis is None:
            return (None,) * rank
        if not -rank <= self.axis < rank:
            raise ShapeError(f"{self} needs axis {self.axis}, but the shape is {tuple(shape)}")
        return tuple(1 if axis == self.axis % rank else None for axis in range(rank))

    def scale_shape(self, shape: Shape) -> Shape:
        """Return the number of blocks along each axis, or ``()`` for one scale per tensor."""
        if self.per_tensor:
            return ()
        extents = zip(shape, self.block_shape(shape), strict=True)
        return tuple(1 if size is None else -(-length // size) for length, size in extents)

    @cached_property
    def parts(self) -> dict[str, Scheme | None]:
        """The scheme of each stored part: ``"scale"``, ``"zero_point"`` or ``"offset"``.

        A part whose scheme is None is stored as plain float32.
        """
        storage = {
            "scale": self.scale_dtype,
            "zero_point": self.element if self.asymmetric else None,
            "offset": self.offset_dtype,
        }
        return {part: _as_scheme(kept) for part, kept in storage.items() if kept is not None}

    @property
    def name(self) -> str:
        """The scheme's name, followed in brackets by any settings that a name cannot express."""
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
        if self.transform is not None:
            name += suffix_of(self.transform)
        if self.run_axis != -1:
            notes.append("runs down columns")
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


def are_alike(first: Scheme, second: Scheme) -> bool:
    """Return whether two schemes store values in the same way, whatever presets they come from."""
    return first == second or first.as_preset("") == second.as_preset("")


def _as_scheme(storage: Format | Scheme) -> Scheme | None:
    if isinstance(storage, Scheme):
        return storage
    return None if storage == FP32 else Scheme(storage, scale_dtype=None)


@dataclass(frozen=True, eq=False)
class Params:
    """The decoded scales, zero points and offsets of a tensor.

    Each is an array with one number per block, or a single number for all blocks.

    Attributes:
        scale: the factor that turns a level of the format into a value.
        zero_point: the level that stands for zero, if the scheme has one.
        offset: the number that is added after scaling, if the scheme has one.
        scale_params: the params of the scales, if the scheme quantizes them in turn.
        offset_params: the params of the offsets, if the scheme quantizes them in turn.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> x = np.array([-1.0, 0.0, 2.5], np.float32)
        >>> aq.quantize(x, "uint8", params=aq.Params(scale=0.5, zero_point=10)).codes
        array([ 8, 10, 15], dtype=uint8)
    """

    scale: Array
    zero_point: Array | None = None
    offset: Array | None = None
    _: KW_ONLY
    scale_params: Params | None = None
    offset_params: Params | None = None

    def _arrays(self) -> dict[str, Array]:
        parts = {"scale": self.scale, "zero_point": self.zero_point, "offset": self.offset}
        return {name: part for name, part in parts.items() if part is not None}

    def map(self, convert: Callable[[Array], Array]) -> Params:
        """Apply ``convert`` to the scale, zero point and offset, but not to the nested params."""
        return replace(self, **{name: convert(part) for name, part in self._arrays().items()})

    def inner(self, part: str) -> Params | None:
        """Return the params that ``"scale"`` or ``"offset"`` is itself quantized with, if any."""
        return {"scale": self.scale_params, "offset": self.offset_params}.get(part)

    def __repr__(self) -> str:
        parts = ((key.name, getattr(self, key.name)) for key in fields(self))
        shown = (
            f"{name}={part!r}" if isinstance(part, Params) else f"{name}={summary(part)}"
            for name, part in parts
            if part is not None
        )
        return f"Params({', '.join(shown)})"
