"""What the second release wrote outside its root is recognised, and replaced."""

import shutil
from pathlib import Path

import pytest

from tests.release import probes
from tests.release.second.probes import SWEEPS, answer

pytestmark = pytest.mark.usefixtures("study")


def test_its_export_is_replaced():
    card = Path("exported/README.md").read_bytes()
    (exported,) = answer("export no-tokenizer --out exported")
    assert answer("import exported --name back")[0]["weights_sha256"] == exported["weights_sha256"]
    assert Path("exported/README.earlier.md").read_bytes() == card


def test_its_winner_is_replaced():
    winner = shutil.copy(probes.ROOT / "sweeps/sharing/winner.yaml", "best.yaml")
    assert answer(f"{SWEEPS['sharing']} --out best.yaml")[0]["winner_recipe"].endswith(winner)
