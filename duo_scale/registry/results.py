"""What has been measured on a model, kept beside it under a key that stands for the inputs."""

import logging
from collections.abc import Callable
from typing import TypeVar

from duo_scale.errors import DamagedError
from duo_scale.storage.records import Record
from duo_scale.storage.store import Store

log = logging.getLogger(__name__)
R = TypeVar("R", bound=Record)


def _folder(kind: type[Record]) -> str:
    return kind.FORMAT.rpartition("/")[2]


class Results:
    """The results in one model's folder, which has a subfolder for each kind."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def read_result(self, kind: type[R], key: str) -> R | None:
        return kind.find(self.store, f"{_folder(kind)}/{key}.json")

    def find_result(self, kind: type[R], key: str) -> R | None:
        """Returns a stored result. A damaged one counts as absent, since it can be computed again."""
        try:
            return self.read_result(kind, key)
        except DamagedError as error:
            log.warning("%s; going on without it.", error)
            return None

    def add_result(self, key: str, result: R, is_right: Callable[[R], bool] = lambda stored: True) -> None:
        """Stores a result. An existing one stays, unless it is damaged or fails `is_right`."""
        name, content = f"{_folder(type(result))}/{key}.json", result.encode()
        if self.store.create(name, content):
            return
        if (stored := self.find_result(type(result), key)) is None or not is_right(stored):
            self.store.write(name, content)

    def delete_result(self, kind: type[Record], key: str) -> None:
        self.store.delete(f"{_folder(kind)}/{key}.json")

    def result_keys(self, kind: type[Record]) -> list[str]:
        names = self.store.list(_folder(kind))
        return [name.removesuffix(".json") for name in names if name.endswith(".json")]

    def results(self, kind: type[R]) -> list[R]:
        return [result for key in self.result_keys(kind) if (result := self.find_result(kind, key))]
