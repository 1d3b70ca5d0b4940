import os

import pytest

from tests.workbench import Workbench

# Nothing in the tests may reach a cloud, or borrow the developer's settings.
for name in [name for name in os.environ if name.startswith(("AWS_", "DUO_SCALE_", "RAY_"))]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test-user",
    AWS_SECRET_ACCESS_KEY="test-secret",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    HF_HUB_DISABLE_TELEMETRY="1",
)


@pytest.fixture
def bench(tmp_path):
    with Workbench(tmp_path) as workbench:
        yield workbench


@pytest.fixture(scope="session")
def reproduced(tmp_path_factory):
    """The tiny recipe, run to its end on one worker. Tests must not change its runs."""
    with Workbench(tmp_path_factory.mktemp("reproduced")) as workbench:
        workbench.outcome = workbench.json("reproduce", workbench.recipe, "--on", "local")
        yield workbench


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """CI installs everything, so a skip there means that something went untested."""
    report = yield
    if report.skipped and os.environ.get("CI") and "gpu" not in item.keywords:
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report
