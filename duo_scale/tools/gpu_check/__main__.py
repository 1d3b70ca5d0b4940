"""The entry point of `make gpu-check`, which installs nothing."""

import importlib.util
import signal
import sys

from duo_scale.errors import DuoScaleError

_SAME_NAME = (
    *("torch", "numpy", "pytest", "pydantic", "typer", "rich", "packaging"),
    *("tokenizers", "safetensors", "tensorboard", "fsspec", "pyarrow"),
    *("pandas", "scipy", "matplotlib", "jinja2", "pylatexenc"),
)
# From each module that the acceptance test imports to the package that brings it.
_NEEDED = {name: name for name in _SAME_NAME} | {"yaml": "pyyaml"}
if sys.version_info < (3, 14):
    _NEEDED["backports.zstd"] = "backports.zstd"


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def main() -> None:
    missing = [package for module, package in _NEEDED.items() if not _is_installed(module)]
    if missing:
        sys.exit(
            f"gpu-check: {sys.executable} lacks {' '.join(missing)}. Install them with pip, "
            "or run `make install` first"
        )
    import typer

    from duo_scale.tools.gpu_check.command import gpu_check

    # A scheduler ends a job this way, and gigabytes of checkpoints would stay behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(gpu_check)
    try:
        app(prog_name="gpu-check")
    except DuoScaleError as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
