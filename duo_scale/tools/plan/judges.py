"""A recipe's judge, as far as it is known without the network."""

from dataclasses import dataclass

from duo_scale.config.recipe import DEFAULT_JUDGE, OWN_JUDGE
from duo_scale.errors import UserError
from duo_scale.pipeline.artifacts import judging_run
from duo_scale.recipes.load import baseline_of
from duo_scale.registry.catalog import Registry
from duo_scale.registry.hf_model import HfModel, hf_key, is_hf_model
from duo_scale.sizing.workload import FLOAT_BYTES, Workload

_DEFAULT_PARAMETERS = 774_030_080


@dataclass(frozen=True)
class PlannedJudge:
    """The size of a judge. With the defaults, it stands for no judge."""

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
        return PlannedJudge(parameters=work.with_recipe(baseline_of(work.recipe, "ar")).parameters)
    if not is_hf_model(name):
        try:
            entry = judging_run(name, registry)
        except UserError as error:
            return PlannedJudge(warnings=(f"The run will not start, because of {error}.",))
        record = entry.run.record
        return PlannedJudge(entry.ref, Workload(record.recipe, record.tokenizer.size, work.layout).parameters)
    key = hf_key(name)
    if copy := HfModel.find(registry.root, key):
        return PlannedJudge(key, copy.record.parameters, sum(file.size for file in copy.record.weights))
    warnings = (
        () if name == DEFAULT_JUDGE else (f"The judge {name} is priced as if it were {DEFAULT_JUDGE}.",)
    )
    size = FLOAT_BYTES * _DEFAULT_PARAMETERS
    return PlannedJudge(key, _DEFAULT_PARAMETERS, stored_bytes=size, download_bytes=size, warnings=warnings)
