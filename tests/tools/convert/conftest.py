import sys

import pytest
import transformers


@pytest.fixture(scope="module")
def own_module_cache(tmp_path_factory):
    """Keeps the code that transformers copies from exports out of the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("modules")
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(folder))
        yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]
