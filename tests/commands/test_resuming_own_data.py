import json

import numpy as np
import pandas as pd
import pytest

from duo_scale.config.source import Source
from duo_scale.data.encoding import ProcessPool
from duo_scale.data.prepare import Preparation, Text, named_tokenizer, prepare
from duo_scale.runtime.progress import ignore_progress
from duo_scale.storage.store import open_store
from tests.data.preparing import kill_at_shard
from tests.workbench import sentences

TEXTS = sentences(100)
FLAT = np.array([token for text in TEXTS for token in (*text.encode(), 256)], "<u2")
WRITERS = {
    "pairs.json": lambda path: path.write_text(json.dumps([{"prompt": "a", "response": t} for t in TEXTS])),
    "ids.bin": FLAT.tofile,
    "text.feather": pd.DataFrame({"text": TEXTS}).to_feather,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITERS)
def test_a_source_gives_the_same_rows_after_a_kill_and_on_more_workers(tmp_path, monkeypatch, name):
    WRITERS[name](tmp_path / name)

    def run(out):
        plan = Preparation(Text([Source(url=str(tmp_path / name))]), 64, *named_tokenizer("bytes"))
        return prepare(plan, open_store(str(tmp_path / out)), ProcessPool(2), ignore_progress, 640)

    # So little text is one batch, which needs no workers.
    whole = run("whole")
    kill_at_shard(monkeypatch, run, tmp_path / "killed", 2)
    monkeypatch.setattr("duo_scale.data.encoding._BATCH_CHARACTERS", 500)
    assert run("killed").manifest == whole.manifest
