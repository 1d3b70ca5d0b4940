import pytest

from tests.report.roots import Root


@pytest.fixture
def root(tmp_path):
    return Root(tmp_path / "root")
