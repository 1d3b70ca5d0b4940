"""Short ways to read a source, shared by these tests."""

from pathlib import Path

import pytest

from duo_scale.config.source import Source
from duo_scale.data.sources import Corpus
from duo_scale.errors import UserError

INPUTS = Path(__file__).parent / "inputs"


def corpus(url, **options):
    return Corpus([Source(url=str(url), **options)])


def texts(url, **options):
    return [document.text for document in corpus(url, **options)]


def refusal(url, **options):
    with pytest.raises(UserError) as caught:
        texts(url, **options)
    return str(caught.value)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
