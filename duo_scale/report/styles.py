"""One colour a method in every figure of a comparison."""

from typing import Any

import matplotlib

from duo_scale.report.drawing import DASHES, REFERENCE_COLOUR

_COLOURS = {
    "ar": "#222222",
    "mdlm": "#e07b14",
    "sedd-absorb": "#c9a400",
    "d3pm-absorb": "#8c510a",
    "duo": "#1f5fa8",
    "udlm": "#1b9e77",
    "sedd-uniform": "#45b8d8",
    "d3pm-uniform": "#7f6bc4",
    "plaid": "#d1338b",
}
_SHADES = {"duo": "Blues", "mdlm": "Oranges", "udlm": "Greens"}
_MARKERS = "osD^vP"


def style(kind: str, number: int) -> dict[str, Any]:
    """`number` counts the variants of one method."""
    marker = _MARKERS[(number + number // len(DASHES) * 2) % len(_MARKERS)]
    return {
        "color": _COLOURS.get(kind, REFERENCE_COLOUR),
        "linestyle": DASHES[number % len(DASHES)],
        "marker": marker,
        "markersize": 3,
    }


def round_style(kind: str, number: int, round_number: int, rounds: int) -> dict[str, Any]:
    """Darker with each round, as in the paper."""
    shade = matplotlib.colormaps[_SHADES.get(kind, "Greys")](0.35 + 0.65 * round_number / max(rounds, 1))
    return {**style(kind, number), "color": shade}
