"""Where packing version 1 parsed a file otherwise. Runs that were begun on its rows keep them."""

from duo_scale.config.source import Source


def ignores_indexes(source: Source) -> bool:
    """Returns whether Megatron's .bin is read as a flat stream, with its .idx no part of the key."""
    return source.packing_version == 1


def takes_lookalikes_for_text(source: Source) -> bool:
    """Returns whether FASTA and most tables are read as plain text when they are named like it."""
    return source.packing_version == 1
