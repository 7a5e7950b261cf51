"""The names and the metadata of the parts of a split GGUF model."""

import glob
import re
from pathlib import Path

from gguf import GGUFWriter, Keys

from anyquant import FileFormatError, SourceNotFoundError
from anyquant_plugins.models.formats.detection import GGUF_SUFFIX
from anyquant_plugins.models.formats.gguf.header import Header, parse_header

KEYS = _NUMBER, _COUNT, _TENSORS = (
    Keys.Split.LLM_KV_SPLIT_NO,
    Keys.Split.LLM_KV_SPLIT_COUNT,
    Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT,
)
_NAME = re.compile(r"(.*)-\d{5}-of-\d{5}\.gguf")


def ending(number: int, count: int) -> str:
    return f"-{number + 1:05}-of-{count:05}{GGUF_SUFFIX}"


def models_at(path: Path) -> list[Path]:
    """Return the existing whole file and first parts that an output of this name may have been."""
    pattern = f"{glob.escape(path.stem)}-00001-of-{'[0-9]' * 5}{GGUF_SUFFIX}"
    return [first for first in [path, *sorted(path.parent.glob(pattern))] if first.is_file()]


def mark_as_part(writer: GGUFWriter, number: int, count: int, tensors: int) -> None:
    writer.add_uint16(_NUMBER, number)
    writer.add_uint16(_COUNT, count)
    writer.add_int32(_TENSORS, tensors)


def first_part(path: Path) -> tuple[Path, Header]:
    """Return the path and the header of the part that holds the model's metadata."""
    return next(iter(headers_of(path).items()))


def headers_of(path: Path) -> dict[Path, Header]:
    """Return the header of a file or, in order, of every part of the model that it is a part of."""
    header = parse_header(path)
    if (count := header.numbers.get(_COUNT) or 1) == 1:
        return {path: header}
    if not isinstance(count, int) or not (named := _NAME.fullmatch(path.name)):
        raise FileFormatError(
            f"{path} is one of {count} parts, whose names must end as in {ending(0, 2)}"
        )
    headers = {}
    for number in range(count):
        if not (part := path.with_name(named[1] + ending(number, count))).is_file():
            raise SourceNotFoundError(f"{path} is one of {count} parts, and {part.name} is missing")
        headers[part] = parse_header(part)
        stated = [headers[part].numbers.get(key) for key in KEYS]
        if stated != [number, count, header.numbers.get(_TENSORS)]:
            raise FileFormatError(
                f"{part} is not part {number + 1} of the same model as {path.name}"
            )
    names = [name for own in headers.values() for name in own.tensors]
    if not len(names) == len(set(names)) == header.numbers.get(_TENSORS):
        raise FileFormatError(f"the parts of {path} do not hold each of its tensors once")
    return headers
