"""The one place that reads users' text into documents."""

from duo_scale.data.sources.corpus import Corpus, Document

__all__ = ["Corpus", "Document"]
