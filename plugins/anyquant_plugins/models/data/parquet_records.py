"""Reads the rows of a Parquet file as records, a few at a time."""

import io
from collections.abc import Iterator

from anyquant import BackendError, FileFormatError
from anyquant.errors import some_of
from anyquant_plugins.models.data.records import KEYS_READ, Located, field_name, names_a_document

_ROWS_AT_ONCE = 16
_BUFFER_BYTES = 1 << 16


def parquet_records(file: io.BufferedIOBase, name: str) -> Iterator[Located]:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise BackendError(
            f"{name} is a Parquet file, and reading it needs pyarrow; install anyquant's llm extra"
        ) from None
    try:
        # Without a buffer, or with pre-buffering, pyarrow reads a whole row group at once.
        table = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        columns = table.schema_arrow.names
        if not names_a_document(columns):
            raise FileFormatError(
                f'{name} needs a "text" or "messages" column, but has {some_of(columns, 10)}'
            )
        wanted = [column for column in columns if field_name(column) in KEYS_READ]
        batches = table.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"row {number}", row
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise FileFormatError(f"{name} cannot be read as Parquet: {error}") from None
