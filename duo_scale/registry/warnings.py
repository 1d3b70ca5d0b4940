"""The warnings that anyone who reads a run's figures must be given."""

from collections.abc import Iterator

from duo_scale.old_formats import packing_v1, packing_v1_runs
from duo_scale.registry.blow_ups import blow_up
from duo_scale.registry.records import RunRecord, format_left_out
from duo_scale.registry.run import VALIDATION_METRIC, Run


def _lopsided_hold_out(record: RunRecord) -> str | None:
    if not packing_v1.holds_out_only_the_end(record) or record.train_data is None or record.round:
        return None
    return packing_v1_runs.lopsided_hold_out(
        record.name, record.recipe.data, record.train_data.sources, record.held_out_sources
    )


def _examples_left_out(record: RunRecord) -> Iterator[str]:
    for side, pin in (("training", record.train_data), ("validation", record.validation_data)):
        if pin and pin.examples_left_out and not record.round:
            yield f"{record.name}'s {side} leaves out {format_left_out(pin.examples_left_out)}"


def warnings_about(run: Run) -> Iterator[str]:
    """Yields a sentence for each thing that makes the run's figures misleading."""
    yield from filter(None, (blow_up(run, run.step), _lopsided_hold_out(run.record)))
    yield from _examples_left_out(run.record)
    counts = dict.fromkeys(run.rows_validated(row) for row in run.history if VALIDATION_METRIC in row)
    if len(counts) > 1:
        yield (
            f"{run.name} was validated on {', then '.join(f'{count:,}' for count in counts)} rows, and "
            "bounds on different rows do not compare"
        )
