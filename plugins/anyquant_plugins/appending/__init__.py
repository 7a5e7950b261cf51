"""Folders of tensors that ``aq.append`` adds rows to, and that ``aq.load`` reads."""

from anyquant import hookimpl
from anyquant.extend import Register


@hookimpl
def anyquant_tensor_files(register: Register) -> None:
    register("appended", f"{__name__}.folders:read_tensors")
