"""Reads calibration and evaluation data: text, JSON Lines, CSV and Parquet files, and images."""

from anyquant import hookimpl
from anyquant.registry.hookspecs import Register


@hookimpl
def anyquant_corpus_readers(register: Register) -> None:
    register("text-and-records", f"{__name__}.file:read_corpus")
    register("images", f"{__name__}.images:read_images")
