"""score and lm-eval."""

import sys
from typing import Annotated

from typer import Argument, Option

from duo_scale.cli import options as o
from duo_scale.cli.launching import On, Site, open_pipeline
from duo_scale.cli.reading import Reading, with_reading_options
from duo_scale.errors import UserError

Draws = Annotated[int, Option(min=2, help="Noise draws for each of a diffusion model's scores.")]
Shots = Annotated[
    int | None, Option(min=0, help="Examples before each question.", show_default="the task's own")
]
Limit = Annotated[int | None, Option(min=1, help="Only each task's first documents.")]
_BOUND_NOTE = (
    "A diffusion model's log-likelihoods are estimates of a lower bound, so its perplexities are upper ones."
)


def read_pairs(url: str, **reading: object) -> list[tuple[str, str]]:
    """Plain documents have an empty prompt."""
    from duo_scale.config.source import ScoredSource
    from duo_scale.config.validation import validate
    from duo_scale.data.encoding import detokenized_pair, detokenized_text
    from duo_scale.data.sources import Corpus, Pair

    pairs = list[tuple[str, str]]()
    for document in (corpus := Corpus([validate(ScoredSource, {"url": url, **reading}, "the items")])):
        if isinstance(document.text, Pair):
            pairs.append(detokenized_pair(document.text, document))
        else:
            earlier = "" if document.is_first else pairs.pop()[1]
            pairs.append(("", earlier + detokenized_text(str(document.text), document)))
    if not pairs:
        raise UserError(f"{url} holds nothing to score")
    if corpus.blank:
        print(f"{corpus.blank:,} blank records or responses are left out.", file=sys.stderr)
    return pairs


@with_reading_options
def score(
    ref: o.Ref,
    data: Annotated[str, Option(metavar="URL", help="Prompts with responses, chats, or plain documents.")],
    draws: Draws = 128,
    form: o.Form = o.FormOption.auto,
    max_too_long: o.MaxTooLong = 0.01,
    seed: o.Seed = 0,
    plugins: o.Plugins = None,
    root: o.Root = None,
    workers: o.Workers = None,
    on: On = None,
    site: Site = None,
    overrides: o.ResourceOverrides = None,
    *,
    reading: Reading,
) -> None:
    """Give log p(response | prompt) for each item of a file, as JSON Lines."""
    from duo_scale.config.recipe import ItemScoring
    from duo_scale.config.validation import validate
    from duo_scale.evaluation.items import form_of
    from duo_scale.pipeline.scoring import Examiner
    from duo_scale.recipes.options import resolve_resources

    settings = validate(ItemScoring, {"draws": draws, "seed": seed}, "score")
    pairs = read_pairs(data, **reading)
    with open_pipeline(root, on, site, overrides) as pipeline:
        o.load_plugins(plugins)
        examiner = Examiner(
            pipeline,
            pipeline.registry.resolve(ref).ref,
            resolve_resources(overrides, workers),
            form.value,
            max_too_long,
        )
        grouping = examiner.framing.grouped_as_trained(pairs)
        scores = grouping.by_pair(examiner.score(grouping.items, settings, data))
    if is_bound := not examiner.is_causal:
        print(_BOUND_NOTE, file=sys.stderr)
    for (prompt, response), found, (item, _) in zip(pairs, scores, grouping.places, strict=True):
        figures = found.model_dump(exclude={"is_greedy"})
        figures["form"] = form_of(grouping.items[item], examiner.framing.form)
        o.emit(True, {"prompt": prompt, "response": response, **figures, "is_bound": is_bound}, "")


def lm_eval(
    ref: o.Ref,
    tasks: Annotated[
        list[str], Argument(metavar="TASK...", help="lm-eval's tasks or groups, or YAML files.")
    ],
    shots: Shots = None,
    limit: Limit = None,
    draws: Draws = 128,
    steps: Annotated[int, Option(min=1, help="Sampling steps, for answers and for the greedy test.")] = 32,
    form: o.Form = o.FormOption.auto,
    max_too_long: o.MaxTooLong = 0.01,
    seed: o.Seed = 0,
    plugins: o.Plugins = None,
    root: o.Root = None,
    workers: o.Workers = None,
    on: On = None,
    site: Site = None,
    overrides: o.ResourceOverrides = None,
    as_json: o.Json = False,
) -> None:
    """Run tasks of lm-evaluation-harness on a model, and store the results for the report."""
    from duo_scale.config.recipe import HarnessSettings
    from duo_scale.config.validation import validate
    from duo_scale.pipeline.scoring import Examiner
    from duo_scale.recipes.options import resolve_resources

    wanted = {"draws": draws, "steps": steps, "seed": seed, "shots": shots, "limit": limit}
    settings = validate(HarnessSettings, wanted, "lm-eval")
    with open_pipeline(root, on, site, overrides) as pipeline:
        o.load_plugins(plugins)
        examiner = Examiner(
            pipeline,
            pipeline.registry.resolve(ref).ref,
            resolve_resources(overrides, workers),
            form.value,
            max_too_long,
        )
        results = examiner.run_harness(tasks, settings)
    rows = [
        (each.task, metric, *map(o.figure, figures), each.documents or "-", each.shots or 0, each.prompts_cut)
        for each in results
        for metric, figures in each.metrics.items()
    ]
    is_bound = not examiner.is_causal
    shown = {"task_version", "shots", "documents", "metrics", "precision", "prompts_cut"}
    o.emit(
        as_json,
        {
            "ref": examiner.ref,
            "is_bound": is_bound,
            "form": examiner.usual_form,
            "tasks": {each.task: each.model_dump(include=shown) for each in results},
        },
        o.table(("task", "metric", "value", "stderr", "documents", "shots", "prompts cut"), rows)
        + f"\n{_BOUND_NOTE}" * is_bound,
    )
