"""Which models can be set against each other by their bounds, and what to keep in mind when they are."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from duo_scale.config.source import portable
from duo_scale.errors import UserError
from duo_scale.registry.blow_ups import blow_up
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.links import lineage
from duo_scale.registry.results import BoundResult
from duo_scale.report.comparability import NEGLIGIBLE_MASK_SHARE
from duo_scale.report.results import source_names
from duo_scale.report.runs import ReportedRun

# Networks whose sizes differ by less than this share count as equal. A mask token alone adds a little.
_NEGLIGIBLE_SIZE_SHARE = 0.01


class Budget(NamedTuple):
    """What went into a checkpoint, with the runs that it started from. None stands for not recorded."""

    steps: int | None
    tokens: int | None
    parameters: int | None

    @classmethod
    def of(cls, registry: Registry, entry: Entry) -> "Budget":
        parameters = entry.run.finished.parameters if entry.run.finished else None
        ancestors = lineage(registry, entry)
        oldest = ancestors[-1].run.record
        if oldest.imported or oldest.parent:
            return cls(None, None, parameters)
        steps = 0
        tokens = 0
        for ancestor in ancestors:
            record = ancestor.run.record
            recipe = record.recipe
            stage = recipe.distill if record.round and recipe.distill else recipe.train
            own_steps = ancestor.checkpoint.step - record.first_step
            steps += own_steps
            tokens += own_steps * stage.batch * recipe.data.length
        return cls(steps, tokens, parameters)


class Contender(NamedTuple):
    """A checkpoint in a comparison."""

    # What sentences call it: its run's name, or its ref if the run is there at another step too.
    name: str
    run: ReportedRun
    step: int
    budget: Budget

    @property
    def ref(self) -> str:
        return f"{self.run.name}@{self.step}"


def require_comparable(runs: Sequence[ReportedRun], has_own_text: bool) -> None:
    """Refuses runs whose bounds would not measure one thing. With `has_own_text`, the text is given."""
    for run in runs:
        if not run.is_denoiser:
            raise UserError(
                f"{run.name} was distilled with {run.distiller}, which trains for samples in few steps, so "
                "its bound is no measure of it. Compare its samples with `duo-scale judge --frontier` and "
                "`duo-scale report`"
            )
    first = runs[0]
    for run in runs:
        if run.tokenization != first.tokenization:
            raise UserError(f"{first.name} and {run.name} do not compare: {_other_tokenization(first, run)}")
    if not has_own_text:
        _require_same_held_out(runs)


def _other_tokenization(first: ReportedRun, second: ReportedRun) -> str:
    tokenizers = [first.record.tokenizer, second.record.tokenizer]
    if tokenizers[0].fingerprint == tokenizers[1].fingerprint:
        return (
            f"their rows have {first.recipe.data.length} and {second.recipe.data.length} tokens, and a "
            "longer row gives each token more context. Train both with one data.length"
        )
    names = " and ".join(f"{portable(each.name)} ({each.fingerprint[:8]})" for each in tokenizers)
    return (
        f"they have the tokenizers {names}, and a loss a token depends on what a token is. "
        f"Train {second.name} with data.tokenizer=run:{first.name}"
    )


def _require_same_held_out(runs: Sequence[ReportedRun]) -> None:
    held_out = [(run.name, pin) for run in runs if (pin := run.record.validation_data)]
    if not held_out:
        raise UserError("these models were all imported, so they have no held-out data; give --data")
    first, first_pin = held_out[0]
    for name, pin in held_out:
        if pin.fingerprint != first_pin.fingerprint:
            texts = " and ".join(f"{each.amount} of {source_names(each)}" for each in (first_pin, pin))
            raise UserError(
                f"{first} and {name} do not compare: they held out different text ({texts}), and each may "
                "have learnt from the other's. Give --data with text that neither has seen"
            )


def require_same_tokens(bounds: dict[str, BoundResult]) -> None:
    """Refuses bounds, given by their refs, that are means over different tokens of the same rows."""
    fewest, *_, most = sorted(bounds, key=lambda ref: bounds[ref].tokens)
    missing = bounds[most].tokens - bounds[fewest].tokens
    if missing > NEGLIGIBLE_MASK_SHARE * bounds[most].tokens:
        raise UserError(
            f"{fewest} and {most} do not compare on this text: {missing:,} of its tokens are the mask token, "
            f"which {fewest} cannot score. Give --data with text that does not spell it"
        )


def caveats(baseline: Contender, other: Contender, protocol: str) -> Iterator[str]:
    """Yields a sentence for each thing, apart from their recipes' merits, that may set two models apart."""
    yield from _budget_caveats(baseline, other)
    texts = [contender.run.record.train_data for contender in (baseline, other)]
    if len({text.fingerprint for text in texts if text}) > 1:
        yield f"{other.name} and {baseline.name} were trained on different text."
    if other.run.method.process != baseline.run.method.process:
        sentence = (
            f"{other.name} is {other.run.method.process} and {baseline.name} "
            f"{baseline.run.method.process}, so part of the difference is how tight their bounds are."
        )
        if protocol == "paper":
            sentence += " The paper protocol also counts them differently; the strict one does not."
        yield sentence


def _budget_caveats(baseline: Contender, other: Contender) -> Iterator[str]:
    ours = other.budget
    theirs = baseline.budget
    if ours.tokens is not None and theirs.tokens is not None and ours.tokens != theirs.tokens:
        yield (
            f"The training budgets differ: {other.name} had {ours.tokens:,} tokens in {ours.steps:,} "
            f"steps, and {baseline.name} {theirs.tokens:,} in {theirs.steps:,}."
        )
    sizes = [size for size in (ours.parameters, theirs.parameters) if size]
    if sizes and max(sizes) > (1 + _NEGLIGIBLE_SIZE_SHARE) * min(sizes):
        yield (
            f"The networks differ in size: {other.name} has {ours.parameters:,} parameters, and "
            f"{baseline.name} {theirs.parameters:,}."
        )


def own_caveats(contender: Contender) -> Iterator[str]:
    """Yields a sentence for each reason to doubt a model's bound, whatever it is compared with."""
    run = contender.run
    if contender.step < run.record.last_step:
        yield f"{run.name} is at step {contender.step:,} of {run.record.last_step:,}."
    if contender.budget.tokens is None:
        yield f"Not all of {run.name}'s training is recorded, so it may have had more, or seen this text."
    if run.round:
        yield f"{run.name} is a student: its bound does not say how well it samples in few steps."
    if warning := blow_up(run.stored, contender.step):
        yield f"{warning}."
