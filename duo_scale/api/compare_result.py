"""What `compare` finds. The fields are the keys of its JSON, and the text is what it prints."""

import textwrap
from dataclasses import dataclass
from typing import Any

from duo_scale.evaluation.bound import format_perplexity
from duo_scale.evaluation.contrast import Contrast, Treatment
from duo_scale.report.formatting import change_span, format_count
from duo_scale.report.settings import format_value
from duo_scale.runtime.display import table


@dataclass(frozen=True)
class Group:
    """Checkpoints that differ only in their seeds. It is named after the first of them."""

    name: str
    refs: list[str]
    seeds: list[int]
    nll_by_seed: list[float]
    # The mean over the seeds, in nats a token.
    nll: float
    ppl: float
    tokens_trained: int | None
    parameters: int | None


@dataclass(frozen=True)
class Difference:
    """One group against the baseline."""

    name: str
    baseline: str
    # Its bound minus the baseline's in nats a token, so that below 0 it is better, and the 95% interval.
    nll: float
    interval: tuple[float, float] | None
    # "better", "worse" or "cannot tell".
    verdict: str
    # These are as in Contrast.
    seeds: int
    training: Treatment
    scoring: Treatment
    # Each setting in which they differ, with its value and the baseline's.
    settings: dict[str, tuple[Any, Any]]

    def __str__(self) -> str:
        nats = f"{self.nll:+.4f} nats a token"
        margin = None
        if self.interval:
            low, high = self.interval
            nats += f" ({low:+.4f} to {high:+.4f})"
            margin = (high - low) / 2
        change = change_span(Contrast(self.nll, margin, self.seeds)).text.replace("−", "-")
        lines = [f"{self._headline}: {nats}, or {change} in perplexity.", f"  {self._coverage}"]
        if self.settings:
            rows = [[key, *map(format_value, values)] for key, values in self.settings.items()]
            changes = table(["setting", self.name, self.baseline], rows)
            lines += ["", textwrap.indent(changes, "  ")]
        return "\n".join(lines)

    @property
    def _headline(self) -> str:
        if self.training == "not covered":
            if self.verdict == "cannot tell":
                return f"Cannot tell {self.name} from {self.baseline}"
            return f"{self.name} is {self.verdict} than {self.baseline}"
        # A group has the name of its first run, and the verdict is not on that run alone.
        if self.verdict == "cannot tell":
            return f"Cannot tell the recipe of {self.name} from that of {self.baseline}"
        return f"The recipe of {self.name} is {self.verdict} than that of {self.baseline}"

    @property
    def _coverage(self) -> str:
        if self.interval is None:
            return "There is no interval: that needs more rows, or several seeds."
        if self.training == "not covered":
            return (
                "With one seed each, the 95% interval covers only rows and noise, not training: "
                "another seed may reverse it."
            )
        if self.training == "paired":
            training = f"training ({self.seeds} seeds, paired)"
        elif self.seeds == 1:
            training = "training (taking the single run to vary as the other side's seeds do)"
        else:
            training = "training (unpaired, as fewer than two seeds are shared)"
        scoring = "but not rows and noise" if self.scoring == "not covered" else "rows and noise"
        return f"The 95% interval covers {training}, {scoring}."


@dataclass(frozen=True)
class CompareResult:
    """Groups of seeds that were scored on the same rows and noise. The first is the baseline."""

    # The sources of the text that was scored, and its tokens.
    text: str
    tokens: int
    protocol: str
    draws: int
    groups: list[Group]
    differences: list[Difference]
    notes: list[str]

    def __repr__(self) -> str:
        """Returns the command's text, which a notebook then shows too."""
        header = ["model", "seeds", "nats a token", "perplexity", "tokens trained", "checkpoints"]
        rows = [
            [
                group.name,
                len(group.seeds),
                f"{group.nll:.4f}",
                format_perplexity(group.ppl, 2),
                "unknown" if group.tokens_trained is None else format_count(group.tokens_trained),
                " ".join(group.refs),
            ]
            for group in sorted(self.groups, key=lambda group: group.nll)
        ]
        draws = "1 draw" if self.draws == 1 else f"{self.draws} draws"
        scored = f"Scored on {self.tokens:,} tokens of {self.text} ({self.protocol} protocol, {draws} a row)."
        notes = "\n".join(f"Note: {note}" for note in self.notes)
        return "\n\n".join(filter(None, [scored, table(header, rows), *map(str, self.differences), notes]))
