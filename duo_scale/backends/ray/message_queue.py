"""The queue that carries the workers' messages to their driver, and its request to stop back to them.

`ray.train.report` is not used for this, because it would hold every worker up.
"""

import threading
import time
from collections import deque
from typing import Any

import ray

from duo_scale.backends.messages import Message
from duo_scale.registry.launches import Stage

POLL_SECONDS = 0.25


class _MessageQueue:
    """The Ray actor that holds the messages, the request to stop, and the stages that workers run next."""

    def __init__(self) -> None:
        self._messages: list[Message] = []
        self._stop = False
        self._stages: list[Stage | None] = []

    def assign(self, stage: Stage | None) -> None:
        """Gives idle workers more to do, or with None lets them go."""
        self._stages.append(stage)

    def assigned(self, turn: int) -> list[Stage | None]:
        """Returns a list that holds this turn's stage, or is empty until one has been assigned."""
        return self._stages[turn : turn + 1]

    def exchange(self, messages: list[Message]) -> bool:
        """Takes a worker's messages, and says whether it should stop."""
        self._messages += messages
        return self._stop

    def collect(self, stop: bool) -> list[Message]:
        """Takes the driver's word on whether to stop, and hands it the messages that have arrived."""
        self._stop = stop
        messages = self._messages
        self._messages = []
        return messages


def open_message_queue() -> Any:
    return on_this_node(_MessageQueue).remote()


def on_this_node(work: Any, **options: Any) -> Any:
    """Makes an actor or a task that runs on the driver's node, since any other node may be taken away."""
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    return ray.remote(num_cpus=0, label_selector=here, scheduling_strategy="DEFAULT", **options)(work)


class MessageRelay:
    """A worker's end of the queue. A thread sends its messages, so that a step never waits for that."""

    def __init__(self, queue: Any, listens: bool) -> None:
        """Starts the relay. With `listens`, it polls for a stop even with nothing to send.

        Workers agree on a stop among themselves, so only one needs to listen.
        """
        self._queue = queue
        self._listens = listens
        self._lock = threading.Lock()
        self._outgoing: deque[Message] = deque()
        self.stop = False
        threading.Thread(target=self._keep_flushing, daemon=True).start()

    def _keep_flushing(self) -> None:
        while True:
            time.sleep(POLL_SECONDS)
            if self._listens or self._outgoing:
                self.flush()

    def flush(self) -> None:
        """Sends the waiting messages, and learns whether to stop."""
        with self._lock:
            messages = [self._outgoing.popleft() for _ in range(len(self._outgoing))]
            self.stop = ray.get(self._queue.exchange.remote(messages))

    def post(self, message: Message) -> None:
        self._outgoing.append(message)

    def post_now(self, message: Message) -> None:
        self.post(message)
        self.flush()
