"""How work tells whoever is watching how far it has come."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Progress:
    task: str
    done: float
    total: float
    # Printed as given, for instance {"loss": "3.21", "tokens/s": "12,000"}.
    figures: dict[str, str] = field(default_factory=dict)


ProgressSink = Callable[[Progress], None]


def ignore_progress(progress: Progress) -> None:
    """The sink for when nobody watches."""
