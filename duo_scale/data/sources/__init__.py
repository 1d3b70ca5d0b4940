"""The one place that reads users' text into documents."""

from duo_scale.data.sources.corpus import Corpus
from duo_scale.data.sources.records import Document, EncodedPair, Pair

__all__ = ["Corpus", "Document", "EncodedPair", "Pair"]
