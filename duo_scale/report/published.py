"""The paper's methods, claims and figures."""

from pathlib import Path

import yaml

from duo_scale.registry.traits import MethodTraits
from duo_scale.storage.records import Part


class PrintedMethod(MethodTraits):
    """One of the paper's methods, with the colour that it has in every figure."""

    distiller: str | None = None
    colour: str


class PrintedRow(Part):
    """One model's row in a table of the paper."""

    values: list[float | None]
    marks: str = ""
    kind: str
    # A model that the paper only quotes has a name, and a reason why no figure of ours compares with it.
    name: str = ""
    unlike: str = ""


class PrintedTable(Part):
    """One of the paper's tables of perplexities."""

    title: str
    # This maps a bound's label to the column's heading.
    columns: dict[str, str]
    # This maps a footnote's mark to its text.
    marks: dict[str, str]
    rows: list[PrintedRow]


class Paper(Part):
    """The contents of published.yaml."""

    # The method that the paper proposes.
    proposed: str
    methods: dict[str, PrintedMethod]
    # The order of the bounds in Table 3.
    best_first: list[str]
    # The methods that are the proposed one without its curriculum.
    curriculum_controls: list[str]
    # The methods of Figure 3.
    variance_methods: list[str]
    # Tables 1 to 3, by their number.
    likelihood: dict[int, PrintedTable]
    # The numbers of sampling steps in Table 4.
    steps: list[int]
    # Table 4, by method, then round (0 is undistilled), then metric, in the order of `steps`.
    quality: dict[str, list[dict[str, list[float]]]]

    def position(self, kind: str) -> tuple[int, str]:
        """Returns a key that sorts the paper's methods in its order, and any others after them."""
        return [*self.methods, kind].index(kind), kind


PAPER = Paper.model_validate(yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes()))
