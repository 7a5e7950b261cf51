"""Text for calibration and evaluation: plain text, JSON Lines, CSV and Parquet."""

from anyquant import hookimpl
from anyquant.extend import Register


@hookimpl
def anyquant_corpus_readers(register: Register) -> None:
    register("text-and-records", f"{__name__}.file:read_corpus")
