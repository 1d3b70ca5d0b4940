"""TensorBoard logs under the root."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from duo_scale.registry.tensorboard_logs import log_store
from duo_scale.storage.store import Store
from duo_scale.training.tags import tagged

# An object cannot be appended to, so a remote log is uploaded whole each time, and kept short.
_REMOTE_FILE_BYTES = 2**18


class TensorBoardLogger:
    """Writes event files in a local root, or writes them locally and uploads them to a remote one."""

    def __init__(self, root: Store, run: str, resumed_at: int, hparams: dict[str, str | float]) -> None:
        self._store = log_store(root, run)
        self._scratch = tempfile.TemporaryDirectory(prefix="duo-scale-board-")
        self._folder = self._store.local_path or Path(self._scratch.name)
        self._run = run
        self._resumed_at = resumed_at
        self._hparams = hparams
        # Opened with the first row, so that on a full disk it fails as any other write to the log does.
        self._writer: SummaryWriter | None = None

    def _open(self) -> SummaryWriter:
        # Tells TensorBoard to forget the steps that an earlier launch logged and this one will redo.
        writer = SummaryWriter(str(self._folder), purge_step=self._resumed_at + 1)
        # With no experiment summary, TensorBoard takes its columns from every run, and not from the first.
        writer._get_file_writer().add_summary(hparams_pb(self._hparams, trial_id=self._run), 0)
        return writer

    def add(self, row: dict[str, float], texts: Sequence[str] = ()) -> None:
        if self._writer is None:
            self._writer = self._open()
        step = int(row["step"])
        for tag, value in tagged(row).items():
            self._writer.add_scalar(tag, value, step)
        for number, text in enumerate(texts, 1):
            # Indented, it is a block of code to TensorBoard's Markdown, and stays text.
            indented = "".join(f"    {line}\n" for line in text.splitlines())
            self._writer.add_text(f"samples/{number}", indented, step)

    def publish(self) -> None:
        """Makes what has been added visible in the root."""
        if self._writer is None:
            return
        self._writer.flush()
        if self._store.local_path is not None:
            return
        for file in self._folder.iterdir():
            self._store.write(file.name, file.read_bytes())
            if file.stat().st_size > _REMOTE_FILE_BYTES:
                self._writer.close()
                file.unlink()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
        self._scratch.cleanup()
