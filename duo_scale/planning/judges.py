"""A recipe's judge, as far as it is known without the network."""

from dataclasses import dataclass, replace

from duo_scale.config.load import baseline_of
from duo_scale.config.recipe import DEFAULT_JUDGE, OWN_JUDGE
from duo_scale.errors import UserError
from duo_scale.pipeline.supply import judging_run
from duo_scale.planning.workload import Workload
from duo_scale.registry.catalog import Registry
from duo_scale.registry.outside import OutsideModel, is_outside, outside_key

_DEFAULT_PARAMETERS = 774_030_080


@dataclass(frozen=True)
class PlannedJudge:
    key: str | None = None  # as a JudgeTask names it
    parameters: int = 0
    stored_bytes: int = 0
    download_bytes: int = 0
    warnings: tuple[str, ...] = ()


def planned_judge(work: Workload, registry: Registry) -> PlannedJudge:
    name = work.recipe.evaluate.judge
    if name is None or not work.recipe.evaluate.sample_steps:
        return PlannedJudge()
    if name == OWN_JUDGE:
        return PlannedJudge(parameters=replace(work, recipe=baseline_of(work.recipe, "ar")).parameters)
    if not is_outside(name):
        try:
            entry = judging_run(name, registry)
        except UserError as error:
            return PlannedJudge(warnings=(f"The run will not start, because of {error}.",))
        record = entry.run.record
        return PlannedJudge(entry.ref, Workload(record.recipe, record.tokenizer.size, work.layout).parameters)
    key = outside_key(name)
    if copy := OutsideModel.find(registry.root, key):
        return PlannedJudge(key, copy.record.parameters, sum(file.size for file in copy.record.weights))
    guess = () if name == DEFAULT_JUDGE else (f"The judge {name} is priced as if it were {DEFAULT_JUDGE}.",)
    return PlannedJudge(key, _DEFAULT_PARAMETERS, 4 * _DEFAULT_PARAMETERS, 4 * _DEFAULT_PARAMETERS, guess)
