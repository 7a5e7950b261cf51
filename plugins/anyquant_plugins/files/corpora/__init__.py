"""Reads calibration and evaluation text from plain text, JSON Lines, CSV and Parquet files."""

from anyquant import hookimpl
from anyquant.extend import Register


@hookimpl
def anyquant_corpus_readers(register: Register) -> None:
    register("text-and-records", f"{__name__}.file:read_corpus")
