"""The callback `wandb`, which copies a run's curves to Weights & Biases."""

import contextlib
import dataclasses
import functools
import logging
import os
import re
import threading
import uuid
from collections import deque
from collections.abc import Mapping
from typing import Any, ClassVar

from duo_scale.config.components import NOT_A_SETTING, register
from duo_scale.config.environment import redact
from duo_scale.config.recipe import Recipe
from duo_scale.errors import UserError, first_line
from duo_scale.extras import require_extra
from duo_scale.registry.run import Run
from duo_scale.storage.records import Record
from duo_scale.training.callbacks import Callback, Outcome
from duo_scale.training.tags import tagged

log = logging.getLogger(__name__)

_KEY_VARIABLES = ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")
_MODES_WITHOUT_SERVER = ("offline", "dryrun", "disabled")
_SECONDS_FOR_AN_ANSWER = 30
_FIRST_PAUSE_SECONDS = 15
_LONGEST_PAUSE_SECONDS = 600
# How long the end of a run waits for W&B. One that is stopped may have only seconds left to requeue itself.
_SECONDS_TO_END = 60
_SECONDS_TO_STOP = 5


class TrackerRecord(Record):
    """Which of W&B's runs belongs to one of ours."""

    FORMAT: ClassVar[str] = "duo-scale/wandb"
    NAME: ClassVar[str] = "wandb.json"

    id: str
    # The first step that no launch has handed to the client. Offline, there is no server to ask.
    next_step: int = 0


def require_tracker(recipe: Recipe) -> None:
    """Refuses a recipe that asks for W&B, if its client or its key is missing."""
    for choice in recipe.cadence.callbacks:
        if choice.kind == WeightsAndBiases.kind and not choice.plugin:
            _require_client_and_key()


def _require_client_and_key() -> None:
    require_extra("wandb")
    if os.environ.get("WANDB_MODE") not in _MODES_WITHOUT_SERVER and not any(map(os.getenv, _KEY_VARIABLES)):
        raise UserError(
            "the callback wandb has no key; export WANDB_API_KEY (on a Ray cluster, also before `ray start` "
            "on every node), or WANDB_MODE=offline"
        )


@register("wandb")
class WeightsAndBiases(Callback):
    """Keeps one W&B run for each of ours. A setting that is left out comes from W&B's own variables."""

    project: str | None = None
    entity: str | None = None
    group: str | None = None
    tags: tuple[str, ...] = ()
    run: Run | None = dataclasses.field(default=None, metadata=NOT_A_SETTING)

    def __post_init__(self) -> None:
        # W&B would refuse these only on the worker.
        if self.project is not None and not re.fullmatch(r"[^/\\#?%:]{1,128}", self.project):
            raise ValueError("project takes up to 128 characters, and none of / \\ # ? % :")
        if not all(0 < len(tag) <= 64 for tag in self.tags):
            raise ValueError("each of the tags takes 1 to 64 characters")

    @functools.cached_property
    def _sender(self) -> "_Sender":
        assert self.run is not None
        return _Sender(self.run)

    def on_start(self, run: str, step: int, recipe: Mapping[str, Any]) -> None:
        # A teacher is grouped with its students, and a sweep's trials with each other.
        family = re.sub(r"\..*\.seed[0-9]+.*", "", recipe["name"])
        self._sender.start(
            project=self.project or os.environ.get("WANDB_PROJECT") or "duo-scale",
            entity=self.entity,
            group=self.group or os.environ.get("WANDB_RUN_GROUP") or family,
            tags=self.tags or None,
            config=dict(recipe),
        )

    def on_log(self, run: str, row: Mapping[str, float]) -> None:
        self._sender.add(row)

    def on_end(self, run: str, step: int, outcome: Outcome) -> None:
        self._sender.end(outcome)


class _Sender:
    """Does all the talking to W&B in a thread of its own, so that training neither waits nor fails with it.

    It begins with the run's whole history, and skips the steps that W&B has. So a step that is redone goes
    only once, and one that W&B missed, or that another trial trained, goes late.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._rows: deque[Mapping[str, float]] = deque(run.history)
        self._has_news = threading.Event()
        self._has_ended = threading.Event()
        self._outcome: Outcome | None = None
        self._options: dict[str, Any] = {}
        self._thread = threading.Thread(target=self._serve, name="wandb", daemon=True)
        self._tracker: Any = None
        self._id = ""
        self._next_step = 0
        self._is_complete = False

    def start(self, **options: Any) -> None:
        self._options = options
        self._thread.start()

    def add(self, row: Mapping[str, float]) -> None:
        self._rows.append(row)
        self._has_news.set()

    def end(self, outcome: Outcome) -> None:
        self._outcome = outcome
        self._has_ended.set()
        self._has_news.set()
        self._thread.join(_SECONDS_TO_STOP if outcome == "stopped" else _SECONDS_TO_END)
        if not self._is_complete:
            log.warning("W&B may lack steps of %s. Its history and TensorBoard have them.", self._run.name)

    def _serve(self) -> None:
        reported = None
        pause = _FIRST_PAUSE_SECONDS
        while not self._is_complete:
            self._has_news.clear()
            is_last = self._has_ended.is_set()
            try:
                self._catch_up(is_last)
            # The client raises errors of many kinds, and they may quote its key.
            except Exception as error:
                if (cause := redact(first_line(error))) != reported:
                    log.warning("W&B is behind, and %s goes on without it: %s", self._run.name, cause)
                    reported = cause
                if self._has_ended.is_set():
                    return
                self._has_ended.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            else:
                self._is_complete = is_last
                if not is_last:
                    self._has_news.wait()

    def _catch_up(self, is_last: bool) -> None:
        """Sends the rows that are waiting and, after the last, how the run ended."""
        if self._tracker is None:
            self._connect()
        rows = [self._rows[index] for index in range(len(self._rows))]
        if rows and (after_last := int(rows[-1]["step"]) + 1) > self._next_step:
            # It is noted first, so that no kill can make a step go twice.
            record = TrackerRecord(id=self._id, next_step=after_last)
            self._run.store.write(TrackerRecord.NAME, record.encode())
        for row in rows:
            step = int(row["step"])
            if step >= self._next_step:
                self._tracker.log(tagged(row), step=step, commit=True)
                self._next_step = step + 1
            self._rows.popleft()
        if is_last:
            self._tracker.summary["outcome"] = self._outcome
            self._tracker.finish(exit_code=int(self._outcome == "failed"))

    def _connect(self) -> None:
        _require_client_and_key()
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        store = self._run.store
        store.create(TrackerRecord.NAME, TrackerRecord(id=uuid.uuid4().hex[:16]).encode())
        record = TrackerRecord.read(store, TrackerRecord.NAME)
        name = self._run.name
        settings = wandb.Settings(
            silent=True,
            init_timeout=_SECONDS_FOR_AN_ANSWER,
            finish_timeout=_SECONDS_FOR_AN_ANSWER,
            finish_timeout_raises=True,
            # Offline, what the client has not written when its node dies is not sent again.
            x_transaction_log_flush_interval=1,
            # The output and the command line may hold secrets.
            console="off",
            x_disable_meta=True,
            # Its button would interrupt this one worker, with nothing saved.
            stop_fn=lambda: log.warning("W&B cannot stop a run; use `duo-scale cancel %s`.", name),
        )
        try:
            tracker = wandb.init(
                id=record.id,
                name=name,
                job_type="distill" if self._run.record.round else "train",
                resume="allow",
                # A notebook may have a W&B run of its own open.
                reinit="create_new",
                # A later launch may have other resources and another cadence.
                allow_val_change=True,
                settings=settings,
                **self._options,
            )
        except Exception:
            # The client's own process keeps the id, and would refuse every later attempt with it.
            with contextlib.suppress(Exception):
                wandb.setup().assert_service().inform_finish(run_id=record.id)
            raise
        self._id = record.id
        # A resumed run's summary comes from the server. Its `step` does not, and starts at 0.
        self._next_step = record.next_step if tracker.offline else tracker.summary.get("_step", -1) + 1
        self._tracker = tracker
        log.info(
            "W&B follows %s at %s", name, os.path.dirname(tracker.dir) if tracker.offline else tracker.url
        )
