"""Where a run's TensorBoard log lies in the root."""

import re

from duo_scale.registry.catalog import TENSORBOARD
from duo_scale.storage.store import Store

# The characters of a run's name that TensorBoard's list shows at its default width.
_SHOWN = 20


def board_name(run: str) -> str:
    """Returns the run's name in TensorBoard.

    Its list shows only the start of a name, so what sets a long one apart goes first.
    """
    if len(run) <= _SHOWN:
        return run
    if trial := re.fullmatch(r"[^.]+(\..*)\.seed([0-9]+)(-.*)?", run):
        # A sweep's trial is told apart by its seed, any suffix, and the values that were swept.
        swept, seed, suffix = trial.groups("")
        values = re.sub(r"\.[a-z][a-z_]*_|^\.", "_", swept)
        return f"s{seed}{suffix}{values}/{run}"
    ending = run[-_SHOWN:]
    whole_words = ending.partition("-")[2]
    return f"{whole_words or ending}/{run}"


def log_store(root: Store, run: str) -> Store:
    """Returns the folder of the run's log. A run that has one under its plain name goes on with that."""
    name = run if len(run) > _SHOWN and root.list(f"{TENSORBOARD}/{run}") else board_name(run)
    return root.child(f"{TENSORBOARD}/{name}")


def delete_log(root: Store, run: str) -> None:
    """Removes only event files and empty folders, as one run's name may be the tag of another's."""
    logs = root.child(TENSORBOARD)
    name = board_name(run)
    for folder in dict.fromkeys([name, run]):
        for file in logs.list(folder):
            if file.startswith("events.out.tfevents."):
                logs.delete(f"{folder}/{file}")
    for folder in dict.fromkeys([name, name.partition("/")[0], run]):
        if not logs.list(folder):
            logs.delete(folder)
