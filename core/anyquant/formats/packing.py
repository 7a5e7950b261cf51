"""Packs codes into one stream of bytes, in C order, lowest bits first and padded with zeros."""

from anyquant.common.array_type import SupportsArrayAPI
from anyquant.common.arrays import Array, device_of, flatten, namespace, size_of
from anyquant.formats.integer import Int
from anyquant.formats.protocol import Format


def packed_size(count: int, bits: int) -> int:
    """Return the number of bytes that ``count`` packed codes of ``bits`` bits take."""
    return -(-count * bits // 8)


def code_dtype_name(element: Format) -> str:
    """Return the name of the dtype of a format's unpacked codes: int8, uint8, int16 or uint16."""
    signed = isinstance(element, Int) and element.signed
    return f"{'' if signed else 'u'}int{8 if element.bits <= 8 else 16}"


def pack(codes: SupportsArrayAPI, element: Format) -> Array:
    """Pack codes of any shape into a flat uint8 array. Negative codes use two's complement."""
    xp, bits = namespace(codes), element.bits
    fields = xp.astype(flatten(codes), xp.int32) & (2**bits - 1)
    packed = _regroup(fields, bits, 8)[: packed_size(size_of(codes), bits)]
    return xp.astype(packed, xp.uint8)


def unpack(data: SupportsArrayAPI, element: Format, count: int) -> Array:
    """Return the first ``count`` codes of a packed stream, as int32."""
    xp, bits = namespace(data), element.bits
    codes = _regroup(xp.astype(data, xp.int32), 8, bits)[:count]
    if isinstance(element, Int) and element.signed:
        sign = 1 << (bits - 1)
        return (codes ^ sign) - sign
    return codes


def _regroup(fields: SupportsArrayAPI, width: int, new_width: int) -> Array:
    """Cut a stream of ``width``-bit fields into ``new_width``-bit ones."""
    if width == new_width or size_of(fields) == 0:
        return fields
    xp = namespace(fields)
    span = width * new_width  # This many bits hold whole fields of either width.
    padding = xp.zeros(-size_of(fields) % new_width, dtype=xp.int32, device=device_of(fields))
    groups = xp.reshape(xp.concat([fields, padding]), (-1, new_width))
    columns = []
    for start in range(0, span, new_width):
        first = start // width
        column = groups[:, first] >> (start % width)
        for index in range(first + 1, (start + new_width - 1) // width + 1):
            column = column | (groups[:, index] << (index * width - start))
        columns.append(column & (2**new_width - 1))
    return flatten(xp.stack(columns, axis=1))
