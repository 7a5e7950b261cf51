"""Checks a stored quantized layer against the config, and reads all or some of its rows."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

import anyquant as aq
from anyquant.common.arrays import namespace
from anyquant.dispatch.lookup import place
from anyquant.storage.layout import TensorInfo
from anyquant.storage.safetensors import ArraySpec
from anyquant_plugins.models.checkpoint.sources.source import Source
from anyquant_plugins.models.formats.compressed_tensors import arguments, arrays
from anyquant_plugins.models.formats.compressed_tensors.arguments import scheme_of

_STORAGES = (arguments.PACKED, arguments.INTEGER, arguments.FLOAT, "naive-quantized")
_FLOATS = ("float16", "bfloat16", "float32")
_PRESETS = {storage: preset for preset, (storage, *_) in arguments.READABLE_BLOCK_FLOATS.items()}
_WORD = 32


class StoredLayer:
    """A quantized layer in a compressed-tensors checkpoint.

    ``info`` describes the tensor that ``read`` returns, and ``array_names`` lists the stored arrays
    that it is built from.
    """

    def __init__(self, source: Source, name: str, storage: Any, weights: Any) -> None:
        if storage not in (*_STORAGES, *_PRESETS):
            raise aq.FileFormatError(f"anyquant cannot read the storage format {storage!r}")
        self._source, self._name, self._storage = source, name, storage
        if storage in _PRESETS:
            self._stored = self._block_float_info(aq.get_scheme(_PRESETS[storage]))
        else:
            self._stored = self._float_scaled_info(weights)
        self._specs = arrays.layer_specs(self._stored, storage)
        for suffix, spec in self._specs.items():
            self._check(suffix, spec)
        self._scheme = scheme_of(self._stored)
        self._unused_zero_point = self._has("_zero_point") and "_zero_point" not in self._specs
        suffixes = dict.fromkeys([*self._specs, "_zero_point", "_g_idx"])
        self.array_names = [name + suffix for suffix in suffixes if self._has(suffix)]
        self._reordered = self._has("_g_idx") and self._is_reordered()
        # Activation reordering scatters a group's columns, so each value gets its own scale.
        scheme = dataclasses.replace(self._scheme, block=(1,)) if self._reordered else self._scheme
        self.info = dataclasses.replace(self._stored, scheme=scheme)

    def rotate(self, transform: aq.Transform) -> None:
        """Record that the stored weights are for an input that has been through ``transform``."""
        scheme = scheme_of(self.info).with_transform(transform)
        scheme.check_shape(self.info.shape)
        self.info = dataclasses.replace(self.info, scheme=scheme)

    def read(self, rows: range | None = None) -> aq.QuantizedTensor:
        return dataclasses.replace(self._codes(rows), scheme=scheme_of(self.info))

    def _codes(self, rows: range | None) -> aq.QuantizedTensor:
        if self._unused_zero_point and self._read("_zero_point").astype(np.float32).any():
            raise aq.FileFormatError(
                "the layer has zero points, but the config says that it is symmetric"
            )
        piece = self._stored if rows is None else self._stored.first_rows(len(rows))

        def read(suffix: str) -> NDArray[Any]:
            return self._read(suffix, None if rows is None else self._rows_in(suffix, rows))

        q = arrays.layer_from(piece, self._storage, read)
        if not self._reordered:
            return q
        assert q.params is not None
        xp, groups = namespace(q.data), place(self._read("_g_idx").astype(np.int64))
        params = q.params.map(lambda part: xp.take(part, groups, axis=1))
        return aq.QuantizedTensor.from_codes(q.codes, scheme_of(self.info), params, q.dtype)

    def _rows_in(self, suffix: str, rows: range) -> range | None:
        """Return the rows of a stored array that the layer's ``rows`` need, or None for all."""
        dtype, shape = self._specs[suffix]
        if suffix in ("", "_packed"):
            return rows
        if len(shape) < 2:
            return None
        if dtype == "int32":  # These are zero points, which are packed down each column.
            bits = self._scheme.element.bits
            return range(rows.start * bits // _WORD, -(-rows.stop * bits // _WORD))
        height = self._scheme.block_shape(self._stored.shape)[0] or 1
        return range(rows.start // height, -(-rows.stop // height))

    def _has(self, suffix: str) -> bool:
        return self._name + suffix in self._source.arrays

    def _info_of(self, suffix: str) -> TensorInfo:
        return self._source.stored(self._name + suffix)

    def _read(self, suffix: str, rows: range | None = None) -> NDArray[Any]:
        name = self._name + suffix
        array: NDArray[Any] = self._source.arrays[name].read(name, rows)
        return array

    def _check(self, suffix: str, spec: ArraySpec) -> None:
        stored = self._info_of(suffix)
        any_integer = suffix in ("_shape", "_g_idx") and stored.dtype.startswith("int")
        if (stored.shape or (1,)) != spec.shape or not (stored.dtype == spec.dtype or any_integer):
            raise aq.FileFormatError(
                f"{stored.name} is {stored.dtype} {stored.shape}, "
                f"but the config implies {spec.dtype} {spec.shape}"
            )

    def _is_reordered(self) -> bool:
        columns = self._stored.shape[1]
        self._check("_g_idx", ArraySpec("int32", (columns,)))
        height, size = self._scheme.block_shape(self._stored.shape)
        groups, in_order = self._read("_g_idx"), np.arange(columns) // (size or columns)
        if (groups == -1).all() or (groups == in_order).all():  # -1 means never calibrated.
            return False
        if self._storage in _PRESETS or height != 1:
            raise aq.FileFormatError(f"anyquant cannot read {self._scheme} with a weight_g_idx")
        if (np.sort(groups) != in_order).any():
            raise aq.FileFormatError(f"weight_g_idx does not put {size} columns in each group")
        return True

    def _float_scaled_info(self, weights: Any) -> TensorInfo:
        if self._storage == arguments.PACKED:
            stored = self._info_of("_shape")
            fits = stored.shape == (2,) and stored.dtype.startswith("int")
            shape = tuple(self._read("_shape").tolist()) if fits else ()
        else:
            shape = self._info_of("").shape
        dtype = self._info_of("_scale").dtype
        if len(shape) != 2 or min(shape) < 1 or dtype not in _FLOATS:
            raise aq.FileFormatError(
                f"expected a matrix with float scales, not {shape} with {dtype}"
            )
        return TensorInfo(self._name, shape, dtype, arguments.scheme_from(weights, dtype))

    def _block_float_info(self, scheme: aq.Scheme) -> TensorInfo:
        grid = self._info_of("_scale").shape
        if len(grid) != 2 or min(grid) < 1:
            raise aq.FileFormatError(f"expected a matrix of scales, not shape {grid}")
        shape = grid[0], grid[1] * arguments.READABLE_BLOCK_FLOATS[scheme.preset][2]
        return TensorInfo(self._name, shape, self._source.model_dtype, scheme)
