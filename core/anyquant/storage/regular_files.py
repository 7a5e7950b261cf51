"""Opens files that a user names or downloads, which may not be regular files."""

import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from anyquant.common.text_files import check_not_pointer
from anyquant.errors import FileFormatError, SourceNotFoundError, file_access


@contextmanager
def open_regular(path: Path) -> Iterator[BufferedReader]:
    """Open a regular file for binary reading, in a ``with`` block.

    A missing file or a broken link raises ``SourceNotFoundError``. A folder, a pipe, a device or
    a Git LFS pointer raises ``FileFormatError``.
    """
    with file_access("read", path):
        if path.is_symlink() and not path.exists():
            raise SourceNotFoundError(
                f"{path} is a link to {path.readlink()}, which is missing; download the model "
                "again, or copy it with the files that its links point to"
            )
        # Reading a pipe could block, and reading a device might never end.
        if not stat.S_ISREG(path.stat().st_mode):
            raise FileFormatError(f"{path} is not a regular file")
        with path.open("rb") as file:
            check_not_pointer(path, file.peek())
            yield file


def map_file(path: Path, size: int) -> memoryview:
    """Map the first ``size`` bytes of a file. Writing to them never changes the file."""
    with open_regular(path) as file:
        if os.fstat(file.fileno()).st_size < size:
            raise FileFormatError(f"{path} is truncated: it should have {size:,} bytes")
        if size == 0:
            return memoryview(bytearray())
        try:  # Torch copies an array that is read-only.
            return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY))
        except OSError:  # The system refuses a private map that is larger than its memory.
            return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
