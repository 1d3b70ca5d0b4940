import pytest

from tests.release.second.probes import lay_out_study


@pytest.fixture
def study(tmp_path, monkeypatch):
    """Works in a folder with the study's recipes and files, and the root that the release made from them."""
    monkeypatch.chdir(tmp_path)
    lay_out_study()
