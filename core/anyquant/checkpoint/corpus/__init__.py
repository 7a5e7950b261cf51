"""Reading calibration and evaluation data, no further than it is used."""

from anyquant.checkpoint.corpus.file import Corpus, read_corpus

__all__ = ["Corpus", "read_corpus"]
