"""Parquet and Arrow files, a few rows of the chosen columns at a time.

A few kilobytes of either can stand for gigabytes. So a file is measured by its metadata before it is
unpacked, and a batch with its repeated values before they become Python objects.
"""

import struct
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from typing import IO, Any

import numpy as np

from duo_scale.config.source import Source
from duo_scale.data.sources.arrow_layout import unpacked_sizes
from duo_scale.data.sources.arrow_rows import read_batches
from duo_scale.data.sources.columns import choose_columns
from duo_scale.data.sources.errors import MAX_CHARACTERS, ROW_BYTES, most_unpacked, refuse_bomb, too_long
from duo_scale.data.sources.records import Record, RecordError
from duo_scale.errors import UserError

_BATCH_ROWS = 256
# Up to this size, reading a Parquet file once more takes only a moment.
_SMALL_FILE = 4 * 2**20
# Arrow has no checksums, but what a failed copy leaves is a run of zeros.
_ZERO_FILLED = r"^\x00{2,}$|\x00{256}"


def read_parquet(stream: IO[bytes], name: str, source: Source, size: int) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        # By default a whole row group is fetched at once, and a row group may be the whole file.
        file = pyarrow.parquet.ParquetFile(
            stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
        _require_one_file(stream, file.metadata)
        names = file.schema_arrow.names
        columns = choose_columns(names, source)
        wanted = sorted({names[position] for position in columns.positions})
        largest = _measure_parquet(stream, file.metadata, wanted, name, size)
        # One value may fill its row group, and be repeated in every row.
        rows = min(_BATCH_ROWS, most_unpacked(size) // largest)
        stream.seek(0)  # Progress counts from here.
        batches = file.iter_batches(rows, columns=wanted, use_threads=False)
        yield from read_batches(_within_ratio(batches, name, size), names, columns, name)
    except RecordError as error:
        raise UserError(f"{name}: {error}") from None
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{name} is not Parquet, or is damaged or cut short: {error}") from error


def read_arrow(stream: IO[bytes], name: str, source: Source, size: int, is_file: bool) -> Iterator[Record]:
    import pyarrow

    try:
        open_reader = pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream
        names = open_reader(stream).schema.names
        columns = choose_columns(names, source)
        for unpacked in accumulate(unpacked_sizes(stream, is_file)):
            refuse_bomb(name, unpacked, size)
        stream.seek(0)
        reader = open_reader(stream)
        whole = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        wanted = sorted(set(columns.positions))
        checked = _within_ratio((_undamaged(batch.select(wanted)) for batch in whole), name, size)
        yield from read_batches(_in_small_batches(checked), names, columns, name)
    except RecordError as error:
        raise UserError(f"{name}: {error}") from None
    except (pyarrow.ArrowException, OSError, EOFError, ValueError, struct.error) as error:
        raise UserError(f"{name} is not Arrow, or is damaged or cut short: {error}") from error


def _in_small_batches(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        for start in range(0, len(batch), _BATCH_ROWS):
            yield batch.slice(start, _BATCH_ROWS)


def _chunks(metadata: Any) -> Iterator[tuple[int, Any]]:
    """Yields each column's chunk in each row group, with the group's number."""
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        yield from ((number, group.column(column)) for column in range(group.num_columns))


def _require_one_file(stream: IO[bytes], metadata: Any) -> None:
    """Refuses files joined with `cat`, where the last footer may fit the first file and hide the rest."""
    ends = (
        (chunk.dictionary_page_offset or chunk.data_page_offset) + chunk.total_compressed_size
        for _, chunk in _chunks(metadata)
    )
    stream.seek(max(ends, default=0))
    if b"PAR1PAR1" in stream.read(metadata.serialized_size + _SMALL_FILE):
        raise ValueError("it is several files joined into one")


def _measure_parquet(stream: IO[bytes], metadata: Any, wanted: list[str], name: str, size: int) -> int:
    """Refuses columns that unpack to too much, and returns the bytes of their largest row group."""
    import pyarrow.parquet

    prefixes = tuple(f"{column}." for column in wanted)
    chunks = [
        (group, chunk)
        for group, chunk in _chunks(metadata)
        if f"{chunk.path_in_schema}.".startswith(prefixes)
    ]
    sizes = [0] * metadata.num_row_groups
    for group, chunk in chunks:
        sizes[group] += chunk.total_uncompressed_size + chunk.num_values
    refuse_bomb(name, sum(sizes) + ROW_BYTES * metadata.num_rows, size)
    repeated = 0
    for group, chunk in chunks:
        if chunk.num_values > MAX_CHARACTERS * metadata.row_group(group).num_rows:
            raise RecordError(too_long("a list"))
        # The metadata counts a repeated string once, and a single row's list may repeat it without end.
        if size <= _SMALL_FILE and chunk.physical_type == "BYTE_ARRAY" and _has_dictionary(chunk):
            paths = [chunk.path_in_schema]
            file = pyarrow.parquet.ParquetFile(stream, metadata=metadata, read_dictionary=paths)
            column = file.read_row_group(group, paths, use_threads=False).column(0)
            repeated += sum(map(_expanded_size, column.chunks))
            refuse_bomb(name, repeated, size)
    return max([1, *sizes])


def _has_dictionary(chunk: Any) -> bool:
    """Returns whether pyarrow can keep the chunk's dictionary, which it cannot with a delta encoding."""
    return chunk.has_dictionary_page and not any(name.startswith("DELTA") for name in chunk.encodings)


def _undamaged(batch: Any) -> Any:
    """Returns the batch, after checking that it is valid and that its text has not been zeroed."""
    import pyarrow.compute

    batch.validate(full=True)
    for array in chain.from_iterable(map(_leaves, batch.columns)):
        is_text = array.type in (pyarrow.string(), pyarrow.large_string())
        if is_text and pyarrow.compute.match_substring_regex(array, _ZERO_FILLED).true_count:
            raise ValueError("zeros stand where text should. If they are meant, save the data as Parquet")
    return batch


def _within_ratio(batches: Iterable[Any], name: str, size: int) -> Iterator[Any]:
    """Passes batches on until they have unpacked to more than a file of `size` bytes may."""
    unpacked = 0
    for batch in batches:
        unpacked += sum(map(_expanded_size, batch.columns))
        refuse_bomb(name, unpacked, size)
        yield batch


def _leaves(array: Any) -> Iterator[Any]:
    """Yields the arrays of plain values that are nested in an array."""
    import pyarrow

    if isinstance(array, pyarrow.StructArray):
        yield from chain.from_iterable(map(_leaves, array.flatten()))
    elif isinstance(array, pyarrow.MapArray):
        yield from _leaves(array.values)
    elif isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray | pyarrow.FixedSizeListArray):
        yield from _leaves(array.flatten())
    else:
        yield array


def _expanded_size(array: Any) -> int:
    """Returns the bytes of an array's strings and the number of its other values, with every repetition."""
    import pyarrow

    size = 0
    for leaf in _leaves(array):
        is_coded = isinstance(leaf, pyarrow.DictionaryArray)
        lengths = _lengths(leaf.dictionary if is_coded else leaf)
        if lengths is None:
            size += len(leaf)
        elif is_coded:
            size += int(lengths[leaf.indices.drop_null().to_numpy()].sum())
        else:
            size += int(lengths.sum())
    return size


def _lengths(array: Any) -> np.ndarray | None:
    """Returns the bytes of each string, or None for an array of other things."""
    import pyarrow.compute

    if array.type in (pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), pyarrow.large_binary()):
        return pyarrow.compute.binary_length(array).fill_null(0).to_numpy()
    if array.type in (pyarrow.string_view(), pyarrow.binary_view()) and len(array):
        # A view is four numbers, of which the first is its length. Many may show the same bytes.
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)
        return views[::4] * array.is_valid().to_numpy(zero_copy_only=False)
    return None
