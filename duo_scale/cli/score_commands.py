"""The commands `score` and `lm-eval`."""

import sys
from typing import Annotated

from typer import Argument, Option

from duo_scale.cli import options as o
from duo_scale.cli.launching import On, Site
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
    """Returns a file's prompts and responses. A plain document is a response to an empty prompt."""
    from duo_scale.config.source import ScoredSource
    from duo_scale.config.validation import validate
    from duo_scale.data.encoding import detokenized_pair, detokenized_text
    from duo_scale.data.sources import Corpus, Pair

    corpus = Corpus([validate(ScoredSource, {"url": url, **reading}, "the items")])
    pairs: list[tuple[str, str]] = []
    for document in corpus:
        if isinstance(document.text, Pair):
            pairs.append(detokenized_pair(document.text, document))
        else:
            # A long document comes in pieces, which are joined again.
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
    from duo_scale.api.launching import LaunchOptions
    from duo_scale.api.scoring import ModelOnWorkers
    from duo_scale.config.recipe import ItemScoring
    from duo_scale.config.validation import validate

    settings = validate(ItemScoring, {"draws": draws, "seed": seed}, "score")
    pairs = read_pairs(data, **reading)
    options = LaunchOptions(root, workers, on, site, overrides)
    with options.pipeline() as pipeline:
        o.load_plugins(plugins)
        model = ModelOnWorkers(pipeline, ref, options.resources(), form.value, max_too_long)
        scores = model.evaluator.score_pairs(pairs, settings, data)
    is_bound = not model.is_causal
    if is_bound:
        print(_BOUND_NOTE, file=sys.stderr)
    for (prompt, response), (found, scored_as) in zip(pairs, scores, strict=True):
        figures = found.model_dump(exclude={"is_greedy"})
        line = {"prompt": prompt, "response": response, **figures, "form": scored_as, "is_bound": is_bound}
        o.emit(True, line, "")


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
    from duo_scale.api.launching import LaunchOptions
    from duo_scale.api.scoring import ModelOnWorkers
    from duo_scale.config.recipe import HarnessSettings
    from duo_scale.config.validation import validate

    wanted = {"draws": draws, "steps": steps, "seed": seed, "shots": shots, "limit": limit}
    settings = validate(HarnessSettings, wanted, "lm-eval")
    options = LaunchOptions(root, workers, on, site, overrides)
    with options.pipeline() as pipeline:
        o.load_plugins(plugins)
        model = ModelOnWorkers(pipeline, ref, options.resources(), form.value, max_too_long)
        results = model.run_harness(tasks, settings)
    rows = []
    for result in results:
        counts = (result.documents or "-", result.shots or 0, result.prompts_cut)
        for metric, (mean, stderr) in result.metrics.items():
            rows.append((result.task, metric, o.figure(mean), o.figure(stderr), *counts))
    text = o.table(("task", "metric", "value", "stderr", "documents", "shots", "prompts cut"), rows)
    if not model.is_causal:
        text += f"\n{_BOUND_NOTE}"
    shown = {"task_version", "shots", "documents", "metrics", "precision", "prompts_cut"}
    value = {
        "ref": model.ref,
        "is_bound": not model.is_causal,
        "form": model.evaluator.forms.usual,
        "tasks": {result.task: result.model_dump(include=shown) for result in results},
    }
    o.emit(as_json, value, text)
