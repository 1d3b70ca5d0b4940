import math

import pytest
import tokenizers

from tests.workbench import WORDS, settings


@pytest.mark.slow
def test_the_papers_network_takes_curriculum_and_distillation_steps_at_length_1024(bench):
    words = ["<|endoftext|>", *WORDS]
    vocabulary = {
        word: number for number, word in enumerate(words + [f"w{n}" for n in range(50258 - len(words))])
    }
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(bench.folder / "tokenizer.json"))
    full_size = settings(
        data=f"{{tokenizer: {bench.folder / 'tokenizer.json'}, length: 1024, hold_out: 0.5}}",
        model="{width: 768, blocks: 12, heads: 12, time_width: 128}",
        objective__curriculum="{schedule: constant, tau: 0.001, final_tau: 0}",
        objective__curriculum__window="{gamma: [-3.55, -1.85]}",
        train="{steps: 2, batch: 1, lr: 3.0e-4, warmup: 0}",
        distill="{rounds: 1, steps: 1, batch: 1, window: {gamma: [-4, -1]}}",
        cadence="{log_every: 1, validation_rows: 1}",
    )
    bench.train(*full_size)
    student = bench.distill("--teacher", "tiny", *full_size)

    shown = bench.json("registry", "show", student["ref"])
    assert [each["parameters"] for each in shown["lineage"]] == [169_627_218] * 2
    rows = bench.registry.get("tiny").history + bench.registry.get("tiny-dcd1").history
    assert [row.get("tau") for row in rows] == [0.001, 0.001, None]
    assert all(0 < row["loss"] < math.inf and row["grad_norm"] > 0 for row in rows)
    assert shown["weights_sha256"] != shown["parent"]["weights_sha256"]
    # Six gigabytes that pytest would keep.
    bench.registry.root.delete("runs")
