"""Gives a file its final length before its contents, without writing the zeros between."""

import os
import sys
from typing import BinaryIO

_SET_SPARSE = 0x900C4  # Windows calls this FSCTL_SET_SPARSE.


def grow(file: BinaryIO, size: int, sparse: bool = False) -> None:
    """Extend an open file with zeros. Windows reserves their space, unless it is ``sparse``."""
    if sys.platform != "win32":
        file.truncate(size)
    else:  # There, ``truncate`` writes every zero.
        import ctypes
        import msvcrt

        system = ctypes.WinDLL("kernel32", use_last_error=True)
        handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
        file.flush()
        if sparse:  # This fails on FAT, which has no sparse files.
            returned = ctypes.byref(ctypes.c_ulong())
            system.DeviceIoControl(handle, _SET_SPARSE, None, 0, None, 0, returned, None)
        position = file.tell()
        os.lseek(file.fileno(), size, os.SEEK_SET)
        if not system.SetEndOfFile(handle):
            raise ctypes.WinError(ctypes.get_last_error())
        os.lseek(file.fileno(), position, os.SEEK_SET)
