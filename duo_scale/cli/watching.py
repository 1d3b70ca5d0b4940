"""Showing a sample in the terminal while it is denoised."""

import sys
import time

from rich.console import Console
from rich.live import Live
from rich.text import Text
from torch import Tensor

from duo_scale.api.sampling import draw_watched
from duo_scale.config.recipe import Resources, Sampling
from duo_scale.registry.catalog import Entry
from duo_scale.runtime.display import printable
from duo_scale.tasks.drawing import decode_tokens, tokens_per_call

# A small model would be done before the eye could follow.
_LEAST_SECONDS = 6


def watch(entry: Entry, settings: Sampling, resources: Resources) -> str:
    """Draws one sample in this process. Without a terminal, each state is a line on standard error."""
    record = entry.run.record
    tokenizer = entry.run.tokenizer()
    console = Console(stderr=True, force_terminal=sys.stderr.isatty(), highlight=False)
    expected_calls = record.recipe.data.length if record.method.is_causal else settings.steps
    # A model with blocks shows its text as fast as it comes.
    pause = 0 if record.method.block else _LEAST_SECONDS / max(32, expected_calls)
    previous: list[str] = []
    calls = 0
    shown_at = 0.0

    def show(row: Tensor) -> None:
        nonlocal previous, calls, shown_at
        calls += 1
        decoded = decode_tokens(row.tolist(), tokenizer, record.method)
        pieces = [printable(piece.replace("\n", "↵")) for piece in decoded]
        text = Text.assemble((f"{calls:4}  ", "dim"))
        for place, piece in enumerate(pieces):
            has_changed = place < len(previous) and previous[place] != piece
            text.append(piece, "reverse" if has_changed else "")
        if console.is_interactive:
            time.sleep(max(0, shown_at + pause - time.monotonic()))
            live.update(text, refresh=True)
        else:
            print(text.plain, file=sys.stderr, flush=True)
        previous = pieces
        shown_at = time.monotonic()

    with Live(console=console, auto_refresh=False, transient=True) as live:
        drawn = draw_watched(entry, settings, resources, show)
    if record.method.block:
        pace = tokens_per_call(drawn.tokens, drawn.network_calls, settings, entry.run)
        print(f"{entry.ref}: {drawn.network_calls} network calls ({pace:.3g} tokens a call)", file=sys.stderr)
    return drawn.texts[0]
