"""A full or read-only folder for a new process. Permissions would not stop root."""


def refusing_writes(folder, code):
    """Python statements after which no file under ``folder`` can be opened for writing."""
    return f"""
import errno, os, sys
def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith({str(folder)!r}):
        if arguments[2] & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.{code}, os.strerror(errno.{code}), arguments[0])
sys.addaudithook(refuse)
"""
