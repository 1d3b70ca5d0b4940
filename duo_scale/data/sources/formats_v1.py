"""Where packing version 1 parsed a file otherwise. Runs that were begun on its rows keep them."""

from duo_scale.config.source import Source


def ignores_indexes(source: Source) -> bool:
    """It read Megatron's .bin as a flat stream, and the .idx was no part of its key."""
    return source.packing_version == 1


def takes_lookalikes_for_text(source: Source) -> bool:
    """It read FASTA and most tables as plain text, if they were named so."""
    return source.packing_version == 1
