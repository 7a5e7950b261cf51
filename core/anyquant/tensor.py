"""A quantized tensor: packed codes, with their scales, zero points and offsets."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from anyquant.common.array_type import DTypeLike, SupportsArrayAPI
from anyquant.common.arrays import (
    LARGEST_VALUE,
    Array,
    DType,
    Shape,
    device_of,
    dtype_name,
    filled,
    is_lazy,
    namespace,
    size_of,
)
from anyquant.common.options import is_integer
from anyquant.definition.given_params import settle_params
from anyquant.dispatch.devices import destination
from anyquant.dispatch.lookup import (
    beside,
    kernels_for,
    move,
    place,
    resolve_dtype,
    use_backend,
    working_on,
)
from anyquant.dispatch.native_codes import checked_codes, to_native
from anyquant.dispatch.transforms import restore_values
from anyquant.errors import DTypeError, OptionError, ScaleError, ShapeError
from anyquant.formats.integer import Int
from anyquant.formats.packing import code_dtype_name, packed_size
from anyquant.scheme import Params, Scheme, are_alike
from anyquant.scheme_names import get_scheme

_STACKED = ". A tensor that jax.vmap or lax.scan stacked can only be used under one of them"


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """The result of ``aq.quantize``. To wrap codes from elsewhere, use ``from_codes``.

    It has ``len``, indexing, ``.T`` and ``@`` as an array does, and ``numpy.asarray`` and the
    functions of ``jax.numpy`` decode it. None of these rounds a value again. Indexing gives a
    quantized tensor where it takes whole blocks, and otherwise the decoded values. A tensor is
    always true, even if it is empty.

    Attributes:
        scheme: how the values are encoded.
        shape: the shape of the original array.
        dtype: the name of the original array's dtype, which ``dequantize`` returns by default.
        data: the packed codes as a flat uint8 array, in C order and lowest bits first.
        parts: the scale, zero point and offset as they are stored. Each is a float32 array or,
            in any other format, a ``QuantizedTensor`` itself.

    Raises:
        ShapeError: when it is built or unpickled, its arrays do not match its scheme and shape.
        DTypeError: an attribute has the wrong type or dtype.

    Examples:
        >>> import numpy as np
        >>> import anyquant as aq
        >>> q = aq.quantize(np.array([[1.0, -7.0], [14.0, 4.0]], np.float32), "int4-row")
        >>> q.codes.tolist(), q.scale.tolist()
        ([[1, -7], [7, 2]], [[1.0], [2.0]])
        >>> q.nbytes  # Four 4-bit codes and two float32 scales.
        10
        >>> q.dequantize().tolist()
        [[1.0, -7.0], [14.0, 4.0]]
        >>> q[1].codes.tolist(), (np.float32([1, 2]) @ q.T).tolist()
        ([7, 2], [-13.0, 22.0])
    """

    scheme: Scheme
    shape: Shape
    dtype: str
    data: Array
    parts: Mapping[str, Array | QuantizedTensor]

    # This makes NumPy, CuPy and Dask leave ``array @ q`` to ``__rmatmul__``.
    __array_priority__ = 1000
    # JAX builds tensors from stacked arrays and placeholders. Those are checked when they are used.
    _is_checked = True

    def __post_init__(self) -> None:
        self._check()

    def _check(self) -> None:
        """Raise unless the arrays are what the scheme and shape need, since kernels trust them."""
        scheme, parts = self.scheme, self.parts
        if not (isinstance(scheme, Scheme) and isinstance(self.shape, tuple | list)):
            raise DTypeError(f"expected a Scheme and a shape, got {scheme!r} and {self.shape!r}")
        shape, size, grid = _layout(scheme, tuple(self.shape))
        vars(self)["shape"] = shape
        if not (isinstance(self.dtype, str) and self.dtype in LARGEST_VALUE):
            raise DTypeError(f"dtype must be one of {', '.join(LARGEST_VALUE)}, not {self.dtype!r}")
        self._check_array("packed codes", self.data, "uint8", (size,))
        if not hasattr(parts, "keys") or parts.keys() != scheme.parts.keys():
            raise ShapeError(f"{scheme} needs a dict of the parts {[*scheme.parts]}, not {parts!r}")
        for name, storage in scheme.parts.items():
            part = parts[name]
            if storage is None:
                self._check_array(name, part, "float32", grid)
            elif not isinstance(part, QuantizedTensor) or not are_alike(part.scheme, storage):
                raise DTypeError(f"the {name} of {scheme} must be quantized to {storage}")
            elif part.shape != grid:
                raise ShapeError(f"the {name} has shape {part.shape}, but the blocks form {grid}")
            else:
                part._check_before_use()

    def _check_array(self, name: str, array: Array, dtype: str, shape: Shape) -> None:
        held = dtype_name(array.dtype) if hasattr(array, "dtype") else type(array).__name__
        if held != dtype or isinstance(array, QuantizedTensor):
            raise DTypeError(f"the {name} of {self.scheme} must be an array of {dtype}, not {held}")
        if array.shape != shape:
            is_stack = len(array.shape) > len(shape) and not self._is_checked
            raise ShapeError(
                f"the {name} of {self.scheme} in shape {self.shape} must have shape {shape}, not "
                f"{tuple(array.shape)}{_STACKED if is_stack else ''}"
            )

    def _check_before_use(self) -> None:
        if not self._is_checked:
            self._check()

    @classmethod
    def from_codes(
        cls,
        codes: SupportsArrayAPI,
        scheme: str | Scheme | DTypeLike,
        params: Params | None = None,
        dtype: str | DType = "float32",
    ) -> QuantizedTensor:
        """Build a tensor from unpacked codes, in the form of ``codes`` or ``native_codes``.

        ``params`` is required if the scheme has scales. ``dtype`` is what the tensor decodes to.
        """
        scheme, codes = get_scheme(scheme), place(codes)
        shape = _shape_of(codes, scheme)
        with working_on(codes):
            codes = codes if scheme.codec else checked_codes(codes, scheme.element)
            if params is not None:
                params = settle_params(
                    params_beside(params, codes), scheme, shape, codes, decoding=True
                )
            elif scheme.scaled:
                raise ScaleError(f"codes of {scheme} need their params")
            data = no_data(codes)
            if size_of(codes):
                data = kernels_for(codes, scheme.plain).pack(codes, scheme.element)
            return assemble(data, shape, scheme, params, value_dtype_name(dtype))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of values."""
        return math.prod(self.shape)

    @property
    def device(self) -> Any:
        """The device that holds the codes."""
        device = device_of(self.data)
        return getattr(self.data, "device", None) if device is None else device

    @property
    def codes(self) -> Array:
        """The unpacked codes, in the tensor's shape.

        They are the values of an integer format, and otherwise bit patterns as uint8 or uint16.
        With a codec they are the bytes of its blocks, so the rows have another length.
        """
        self._check_before_use()
        xp, element = namespace(self.data), self.scheme.element
        with working_on(self.data) as data:
            if self.scheme.codec is not None:
                return xp.reshape(xp.asarray(data, copy=True), self.scheme.code_shape(self.shape))
            if self.size == 0:
                dtype = getattr(xp, code_dtype_name(element))
                return xp.zeros(self.shape, dtype=dtype, device=self.device)
            codes = kernels_for(data, self.scheme.plain).unpack(data, element, self.size)
            return xp.reshape(codes, self.shape)

    @property
    def native_codes(self) -> Array:
        """The codes in the library's own dtype for the format, such as ``torch.float8_e4m3fn``.

        They are not scaled. ``DTypeError`` is raised if the library has no such dtype.
        """
        return to_native(self.codes, self.scheme.element)

    @property
    def scale(self) -> Array | None:
        """The float32 scales, of shape ``scheme.scale_shape(shape)``; None for a plain cast."""
        return self._decoded("scale")

    @property
    def zero_point(self) -> Array | None:
        """The zero point of each block, as int32 for an integer format; None if there is none."""
        xp, values = namespace(self.data), self._zero_point()
        if values is not None and isinstance(self.scheme.element, Int):
            with working_on(values):
                return xp.astype(values, xp.int32)
        return values

    @property
    def offset(self) -> Array | None:
        """The float32 offset of each block; None if the scheme has no offset."""
        return self._decoded("offset")

    @property
    def params(self) -> Params | None:
        """The params, which ``aq.quantize`` can apply to other arrays; None for a plain cast."""
        self._check_before_use()
        if not self.scheme.scaled:
            return None
        nested = {
            f"{name}_params": part.params
            for name, part in self.parts.items()
            if isinstance(part, QuantizedTensor) and part.scheme.scaled
        }
        return Params(self.scale, self._zero_point(), self.offset, **nested)

    @property
    def nbytes(self) -> int:
        """The stored size in bytes of the packed codes, scales, zero points and offsets."""
        return size_of(self.data) + sum(
            part.nbytes if isinstance(part, QuantizedTensor) else 4 * size_of(part)
            for part in self.parts.values()
        )

    @property
    def bits_per_value(self) -> float:
        """The average number of stored bits per value, scales included."""
        return 8 * self.nbytes / self.size if self.size else 0.0

    def dequantize(self, dtype: str | DType | None = None, *, backend: str | None = None) -> Array:
        """Decode the tensor to an array, by default of the original dtype.

        The array is in the library and on the device of the codes, unless a backend is chosen.
        Finite codes give finite values: those beyond a narrower dtype are clamped to its range.
        """
        with use_backend(backend), working_on(place(self.data)) as data:
            tensor = self if data is self.data else self._map(place)
            return tensor._values(self.dtype if dtype is None else value_dtype_name(dtype))

    def to(self, backend: Any = None, device: Any = None) -> QuantizedTensor:
        """Return the tensor on another backend or device, without a copy where possible.

        A device alone, as in ``q.to("cpu")`` or ``q.to("cuda:0")``, keeps the tensor's library.
        If that library has no CPU arrays, ``"cpu"`` means NumPy.
        """
        backend, device = destination(self.data, backend, device)
        return self._map(lambda array: move(array, backend, device))

    @property
    def T(self) -> QuantizedTensor:
        """The transposed matrix, with the same values. Its blocks are transposed too.

        The codes are rearranged only when they are read, so ``x @ q.T`` costs nothing extra.
        """
        from anyquant.ops.transposition import transposed_with_parts

        if self.ndim > 2:
            raise ShapeError(f".T is for matrices, not shape {self.shape}; dequantize it first")
        if self.ndim < 2:
            return self
        if self._transpose_of is not None:
            return self._transpose_of
        view = object.__new__(QuantizedTensor)
        scheme, shape = transposed_with_parts(self.scheme), self.shape[::-1]
        vars(view).update(scheme=scheme, shape=shape, dtype=self.dtype, _transpose_of=self)
        return view

    if TYPE_CHECKING:  # A type checker that saw __getattr__ would accept any misspelt name.

        @property
        def _transpose_of(self) -> QuantizedTensor | None: ...

    else:
        _transpose_of = None

        def __getattr__(self, name):
            """Make the ``data`` and ``parts`` of a result of ``.T`` when they are first read."""
            if name not in ("data", "parts") or self._transpose_of is None:
                return object.__getattribute__(self, name)  # This raises the usual error.
            from anyquant.ops.transposition import transpose

            made = transpose(self._transpose_of)
            if not is_lazy(made.data):  # A tracer must not outlive its trace.
                vars(self).update(data=made.data, parts=made.parts)
            return getattr(made, name)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update((field.name, state.get(field.name)) for field in dataclasses.fields(self))
        if getattr(self.data, "ndim", None) == 1:
            self._check()
        else:
            vars(self)["_is_checked"] = False

    def __array__(self, dtype: DType = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise OptionError("a quantized tensor must be decoded, so copy=False cannot be met")
        name = self.dtype if dtype is None else dtype_name(dtype)
        values = self.to("numpy")._values(name if name in LARGEST_VALUE else self.dtype)
        return namespace(values).asarray(values, dtype=dtype)

    @property
    def __jax_array__(self) -> Callable[[], Array]:
        # JAX's operators decode whatever has this, and ``x @ q.T`` must reach ``__rmatmul__``.
        if self._transpose_of is not None:
            raise AttributeError("__jax_array__")
        return partial(self.dequantize, backend="jax")

    def __bool__(self) -> bool:
        return True  # Otherwise ``if q:`` and ``q or default`` would depend on the length.

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a tensor without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[QuantizedTensor | Array]:
        return (self[position] for position in range(len(self)))

    def __getitem__(self, key: Any) -> QuantizedTensor | Array:
        from anyquant.ops.indexing import index

        return index(self, key)

    def __matmul__(self, other: SupportsArrayAPI | QuantizedTensor) -> Array:
        from anyquant.ops.matrix_operator import product

        return product(self, other) if hasattr(other, "ndim") else NotImplemented

    def __rmatmul__(self, other: SupportsArrayAPI) -> Array:
        from anyquant.ops.matrix_operator import product

        return product(other, self) if hasattr(other, "ndim") else NotImplemented

    def _values(self, dtype_name: str) -> Array:
        dtype = resolve_dtype(dtype_name, self.data)
        if self.size == 0:
            return namespace(self.data).zeros(self.shape, dtype=dtype, device=self.device)
        if self.scheme.transform is not None:
            return restore_values(self._plain()._values("float32"), self.scheme, dtype)
        kernels = kernels_for(self.data, self.scheme)
        return kernels.decode(self.data, self.shape, self.scheme, self.params, dtype)

    def _plain(self) -> QuantizedTensor:
        """Return the same codes and scales as a tensor of the transformed values."""
        return dataclasses.replace(self, scheme=self.scheme.plain)

    def _decoded(self, name: str) -> Array | None:
        if not isinstance(part := self.parts.get(name), QuantizedTensor):
            return part
        with working_on(part.data):
            return part._values("float32")

    def _zero_point(self) -> Array | None:
        if self.scheme.zero_point is None:
            return self._decoded("zero_point")
        with working_on(self.data):
            return filled(self.scheme.scale_shape(self.shape), self.scheme.zero_point, self.data)

    def _map(self, convert: Callable[[Array], Array]) -> QuantizedTensor:
        parts = {
            name: part._map(convert) if isinstance(part, QuantizedTensor) else convert(part)
            for name, part in self.parts.items()
        }
        data = convert(self.data)
        return unchecked(self.scheme, self.shape, self.dtype, data, parts, self._is_checked)

    def __repr__(self) -> str:
        return (
            f"<QuantizedTensor {self.scheme}, shape {self.shape}, from {self.dtype}, "
            f"{self.nbytes:,} bytes, {self.bits_per_value:.4g} bits per value>"
        )


def unchecked(
    scheme: Scheme, shape: Shape, dtype: str, data: Any, parts: Mapping[str, Any], fits: bool
) -> QuantizedTensor:
    """Build a tensor without a check. Unless it is known that it ``fits``, each use checks it."""
    q = object.__new__(QuantizedTensor)
    vars(q).update(
        scheme=scheme, shape=shape, dtype=dtype, data=data, parts=parts, _is_checked=fits
    )
    return q


@lru_cache(maxsize=1024)
def _layout(scheme: Scheme, shape: Shape) -> tuple[Shape, int, Shape]:
    """Return a valid shape in Python's integers, the bytes of its codes and its scale shape."""
    shape = tuple(int(length) if is_integer(length) else length for length in shape)
    if any(isinstance(length, float | str | None) or length < 0 for length in shape):
        raise ShapeError(f"a shape has integers of at least 0, not {shape}")
    scheme.check_shape(shape)
    return shape, packed_size(math.prod(shape), scheme.element.bits), scheme.scale_shape(shape)


def _shape_of(codes: SupportsArrayAPI, scheme: Scheme) -> Shape:
    """Return the shape of the tensor that has these codes."""
    shape, codec = list(codes.shape), scheme.codec
    if codec is not None and len(shape) >= -scheme.run_axis:
        if dtype_name(codes.dtype) != "uint8":
            raise DTypeError(f"the codes of {codec.name} are uint8, not {dtype_name(codes.dtype)}")
        blocks, extra = divmod(shape[scheme.run_axis], codec.nbytes)
        if extra:
            raise ShapeError(f"shape {tuple(shape)} has no whole blocks of {codec.nbytes} bytes")
        shape[scheme.run_axis] = blocks * codec.size
    scheme.check_shape(tuple(shape))
    return tuple(shape)


def assemble(
    data: SupportsArrayAPI, shape: Shape, scheme: Scheme, params: Params | None, dtype: str
) -> QuantizedTensor:
    """Build a tensor from a kernel's packed codes, and params that are rounded for storage."""
    parts = {}
    for name, storage in scheme.parts.items():
        assert params is not None
        values = getattr(params, name)
        if storage is not None:
            inner = params.inner(name)
            if size_of(values):
                packed = kernels_for(values, storage).store(values, storage, inner)
            else:
                packed = no_data(values)
                inner = (
                    unit_params(storage, tuple(values.shape), values) if storage.scaled else None
                )
            values = assemble(packed, tuple(values.shape), storage, inner, "float32")
        parts[name] = values
    return unchecked(scheme, shape, dtype, data, parts, True)


def params_beside(params: Params, like: SupportsArrayAPI) -> Params:
    """Move the arrays of ``params`` to the library and device of ``like``."""
    if not isinstance(params, Params):
        raise DTypeError(f"expected aq.Params(scale, zero_point), got {type(params).__name__}")
    moved = params.map(lambda part: beside(part, like) if hasattr(part, "dtype") else part)
    nested: dict[str, Any] = {
        f"{part}_params": params_beside(inner, like)
        for part in ("scale", "offset")
        if (inner := params.inner(part)) is not None
    }
    return dataclasses.replace(moved, **nested)


def no_data(like: SupportsArrayAPI) -> Array:
    """Return the packed codes of an empty tensor, on the device of ``like``."""
    xp = namespace(like)
    return xp.zeros((0,), dtype=xp.uint8, device=device_of(like))


def unit_params(scheme: Scheme, shape: Shape, like: SupportsArrayAPI) -> Params:
    """Return params with a scale of 1, for an empty tensor."""
    zero_point, offset = (0 if scheme.asymmetric else None), (0 if scheme.has_offset else None)
    return settle_params(Params(1, zero_point, offset), scheme, shape, like)


def value_dtype_name(dtype: str | DType) -> str:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    name = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}.get(name, name)
    if name not in LARGEST_VALUE:
        raise DTypeError(f"dtype must be one of {', '.join(LARGEST_VALUE)}, not {name}")
    return name
