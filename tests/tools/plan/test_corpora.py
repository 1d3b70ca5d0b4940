"""The size of text that is not yet prepared."""

import pytest

from duo_scale.config.source import Source
from duo_scale.tools.plan.corpora import text_size
from tests.data.preparing import write_records


@pytest.mark.parametrize(("limit", "chats"), [(None, 400), (100, 100)])
def test_each_answer_of_a_chat_counts_as_a_row(tmp_path, limit, chats):
    turns = [{"role": role, "content": "word " * 60} for role in ("user", "assistant")] * 10
    path = write_records(tmp_path / "chats.jsonl", [{"messages": turns}] * 400)
    size = text_size(Source(url=str(path), limit=limit), 50258, 2048)
    assert size.tokens / 2046 == pytest.approx(10 * chats, rel=0.1)
    assert size.documents == pytest.approx(chats, rel=0.1)
