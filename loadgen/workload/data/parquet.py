"""The entries of a Parquet file, a batch at a time."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from loadgen.errors import UsageError
from loadgen.text import one_line
from loadgen.workload.data.entries import Entry

_MAGIC = b"PAR1"
_BUFFER_BYTES = 1 << 20  # for each column. With none, a whole row group is read, which may be gigabytes.
_BATCH_BYTES = 1 << 20  # few enough to be decoded between two sends
_MOST_BATCH_ROWS = 256  # the size that a file states leaves out the values that repeat


def is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            opening = file.read(len(_MAGIC) + 1)
    except OSError:
        return False  # reading it as text will say why
    return opening.startswith(_MAGIC) and opening[len(_MAGIC) :] < b" "  # a prompt may begin with those letters


def parquet_entries(path: Path) -> Iterator[Entry]:
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        hint = "Install loadgen's extra for it: pip install 'loadgen[parquet]', or pip install pyarrow."
        raise UsageError(f"{path} is a Parquet file, which needs pyarrow.", hint) from None
    numbers = count(1)
    try:
        with path.open("rb") as raw, parquet.ParquetFile(raw, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                rows = _batch_rows(file.metadata.row_group(group))
                for batch in file.iter_batches(rows, row_groups=[group], use_threads=False):
                    for values in zip(*map(_values, batch.columns), strict=True):
                        yield Entry(next(numbers), dict(zip(batch.schema.names, values, strict=True)))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UsageError(f"{path} cannot be read as Parquet: {one_line(str(error))}", "Download it again.") from None


def _batch_rows(group: Any) -> int:
    fitting: int = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
    return max(1, min(fitting, _MOST_BATCH_ROWS))


def _values(column: Any) -> list[Any]:
    import pyarrow

    # Python's own types have no nanoseconds, which pandas writes. A zone does not change the differences.
    if pyarrow.types.is_timestamp(column.type):
        column = column.cast(pyarrow.timestamp("us"), safe=False)
    elif pyarrow.types.is_duration(column.type):
        column = column.cast(pyarrow.duration("us"), safe=False)
    return list(map(_as_json, column.to_pylist()))


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):  # every struct of a column has the fields of all, as nulls
        return {key: _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, bytes):  # older writers keep text so
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float | None) else str(value)
