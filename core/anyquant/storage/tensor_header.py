"""A quantized tensor's scheme and shape as bytes, which a state dict or an operator can hold."""

import json

from anyquant.common.arrays import Shape
from anyquant.errors import FileFormatError
from anyquant.scheme import Scheme
from anyquant.storage.descriptions import describe, scheme_from, version_for
from anyquant.storage.json_text import parse_object
from anyquant.storage.layout import check_version
from anyquant.storage.safetensors import is_shape


def write_header(scheme: Scheme, shape: Shape) -> bytes:
    """Return the header that records a quantized tensor's scheme and shape in a state dict.

    The header keeps the tensor's codes from being read later with another scheme.
    """
    described = describe(scheme)
    record = {"version": version_for(described), "scheme": described, "shape": shape}
    return json.dumps(record, separators=(",", ":"), sort_keys=True).encode()


def read_header(header: bytes) -> tuple[Scheme, Shape]:
    """Return the scheme and the shape that ``write_header`` recorded."""
    record = parse_object(header.decode(errors="replace"), "its header")
    check_version(record)
    if not is_shape(record.get("shape")):
        raise FileFormatError("its header has no shape")
    return scheme_from(record.get("scheme")), tuple(record["shape"])
