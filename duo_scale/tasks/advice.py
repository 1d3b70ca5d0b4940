"""What to tell the user of a run that has blown up."""

from duo_scale.registry.blow_ups import blow_up, blow_up_in
from duo_scale.registry.catalog import Registry
from duo_scale.registry.records import RunRecord
from duo_scale.registry.run import VALIDATION_METRIC, Run


def lower_rate_advice(record: RunRecord, registry: Registry) -> str:
    """Says how to start over. Under `reproduce`, a new name would train a round's teacher again."""
    if not record.round or record.recipe.distill is None:
        return (
            f"Start again with --name NEW --set train.lr={record.recipe.train.lr / 10:.3g}, or another rate"
        )
    first = record
    while first.parent and (first.round or 0) > 1:
        first = registry.get(first.parent.run).record
    return (
        f"Start the rounds again with `duo-scale distill RECIPE --teacher {first.parent} --name NEW "
        f"--set distill.lr={record.recipe.distill.lr / 10:.3g}`, or another rate"
    )


def advice_on_divergence(run: Run, registry: Registry) -> str:
    """Names only a checkpoint that was validated, as the damage may have come at any step after one."""
    validated = [checkpoint for checkpoint in run.checkpoints if VALIDATION_METRIC in checkpoint.metrics]
    good = [checkpoint.step for checkpoint in validated if not blow_up_in(checkpoint.metrics, run.record)]
    sentences = [
        f"The last good checkpoint is {run.name}@{good[-1]}" if good else "No good checkpoint was saved",
        lower_rate_advice(run.record, registry),
    ]
    if good and not run.record.round:
        sentences.append(_start_from_advice(run, good[-1]))
    sentences.append("To go on with this run all the same, add --set cadence.patience=null")
    return ". ".join(sentences)


def advice_on_non_finite(run: Run, registry: Registry) -> str:
    start_over = lower_rate_advice(run.record, registry)
    steps = [checkpoint.step for checkpoint in reversed(run.checkpoints)]
    good = next((step for step in steps if not blow_up(run, step)), None)
    if good is None:
        return f"No good checkpoint was saved. {start_over}"
    sentences = [
        f"The last good checkpoint is {run.name}@{good}, and the same command would repeat this step"
    ]
    if run.launches[-1].precision != "float32":
        sentences.append("Try --set resources.precision=float32")
    sentences.append(start_over)
    if not run.record.round:
        sentences.append(_start_from_advice(run, good))
    return ". ".join(sentences)


def _start_from_advice(run: Run, step: int) -> str:
    return f"Adding --set start_from={run.name}@{step} keeps the steps up to there"
