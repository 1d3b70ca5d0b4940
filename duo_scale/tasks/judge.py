"""The tasks in which a left-to-right model reads text: judging samples, and scoring an outside model."""

import functools
import math

import numpy as np

from duo_scale.data.shards import Dataset
from duo_scale.errors import DamagedError, NonFiniteError
from duo_scale.evaluation.bound import estimate_bound, format_perplexity, perplexity, weighted_score
from duo_scale.evaluation.counts import mean_entropy
from duo_scale.evaluation.generative import (
    Judge,
    JudgeScore,
    NothingToJudgeError,
    judge_texts,
    network_losses,
)
from duo_scale.evaluation.hf_model import HfLikelihood, load_judge
from duo_scale.registry.catalog import is_run
from duo_scale.registry.hf_model import HfModel, HfResult
from duo_scale.registry.links import entry_sha256
from duo_scale.registry.records import DataPin
from duo_scale.registry.results import QualityResult, RealTextResult
from duo_scale.runtime.hardware import Numerics
from duo_scale.runtime.progress import Progress
from duo_scale.tasks.context import Context
from duo_scale.tasks.evaluation_specs import HfScoreTask, JudgeRealTask, JudgeTask
from duo_scale.tasks.networks import load_network
from duo_scale.version import code_version


def judge_named(name: str, context: Context) -> Judge:
    """Returns the judge of this name, which a worker loads only once."""
    if name not in context.judges:
        context.judges[name] = _open_judge(name, context)
    return context.judges[name]


def _open_judge(name: str, context: Context) -> Judge:
    if not is_run(name):
        return load_judge(HfModel.open(context.registry.root, name), context.world.device)
    entry = context.registry.resolve(name)
    network, sha256 = load_network(entry, context.world.device, Numerics())
    # It has only ever seen an EOS in a row's last place, and would punish any text that runs on.
    longest = entry.run.record.recipe.data.length - 1
    return Judge(
        entry.ref,
        sha256,
        entry.run.tokenizer(),
        longest,
        network,
        functools.partial(network_losses, network),
        lambda tokens: network(tokens[None]).hidden[0, -1],
        needs_bos=True,
    )


def real_rows(data: Dataset, count: int) -> list[list[int]]:
    """Returns rows from all over the text, because neighbouring rows come from one document."""
    places = np.linspace(0, data.rows - 1, min(count, data.rows)).round().astype(int).tolist()
    return [data.read(place, place + 1)[0].tolist() for place in places]


def _finite_score(texts: list[str], reader: Judge, name: str, context: Context) -> JudgeScore:
    """Has the judge read the texts, with progress shown under `name`, and refuses a non-finite loss."""
    score = judge_texts(reader, texts, context.world, context.advancing(name))
    if not math.isfinite(score.nll):
        raise NonFiniteError(f"the loss of the judge {reader.name} is not finite")
    return score


def judge_real(task: JudgeRealTask, context: Context) -> None:
    """Stores the judge's loss on held-out rows."""
    registry = context.registry
    reader = judge_named(task.real.judge, context)
    entry = registry.resolve(task.ref)
    data = Dataset.open(registry.root, task.real.data)
    tokenizer = entry.run.tokenizer()
    texts = [tokenizer.decode(row) for row in real_rows(data, task.real.count)]
    name = "judge real text"
    score = _finite_score(texts, reader, name, context)
    key = task.key(entry, registry)

    def save() -> None:
        result = RealTextResult(
            step=entry.checkpoint.step,
            weights_sha256=entry_sha256(entry),
            code_version=code_version(),
            data=DataPin.of(task.real.data, data),
            count=len(texts),
            entropy=mean_entropy(data, data.rows),
            judge=reader.name,
            judge_sha256=reader.sha256,
            **vars(score),
        )
        entry.run.add_result(str(key), result)

    context.world.on_leader(save)
    context.report(Progress(name, 1, 1, {"perplexity": format_perplexity(perplexity(score.nll))}))


def judge(task: JudgeTask, context: Context) -> None:
    """Stores the judge's loss on samples that have already been drawn."""
    registry = context.registry
    entry = registry.resolve(task.samples.ref)
    samples = task.samples.result(registry)
    reader = judge_named(task.judge, context)
    key = task.key(entry, registry)
    name = f"judge {task.samples.title}"
    if samples is None or key is None:
        raise DamagedError(f"the samples of {entry.ref}, or their judge, have gone; run the command again")
    try:
        score = _finite_score(samples.texts, reader, name, context)
    except NothingToJudgeError:
        if not task.is_optional:
            raise
        context.report(Progress(name, 1, 1, {"perplexity": "none, as the samples hold no text"}))
        return
    result = QualityResult(
        step=samples.step,
        weights_sha256=samples.weights_sha256,
        code_version=code_version(),
        precision=samples.precision,
        settings=task.samples.settings,
        judge=reader.name,
        judge_sha256=reader.sha256,
        **vars(score),
    )
    context.world.on_leader(lambda: entry.run.add_result(key, result))
    context.report(Progress(name, 1, 1, {"perplexity": format_perplexity(perplexity(score.nll))}))


def score_hf_model(task: HfScoreTask, context: Context) -> None:
    """Stores a Hugging Face model's likelihood on a prepared data set."""
    root = context.registry.root
    world = context.world
    hf_model = HfModel.open(root, task.model)
    data = Dataset.open(root, task.data)
    model = load_judge(hf_model, world.device)
    name = f"evaluate {hf_model.record.name}"
    likelihood = HfLikelihood(task.settings.protocol)
    scored = [part.sample(task.settings.rows) for part in data.parts]
    scores = [
        estimate_bound(model, likelihood, rows, task.settings, 1, world, context.advancing(name))
        for rows in scored
    ]
    score = weighted_score(scores, data.shares, is_exact=True)
    if not math.isfinite(score.nll):
        raise NonFiniteError(f"the loss of {model.name} is not finite")
    result = HfResult(
        model=model.name,
        files_sha256=model.sha256,
        code_version=code_version(),
        settings=task.settings,
        data=DataPin.of(task.data, data),
        nll=score.nll,
        stderr=score.stderr,
        tokens=score.tokens,
    )
    world.on_leader(lambda: hf_model.add_result(task.key(data), result))
    context.report(Progress(name, 1, 1, {"nll": f"{score.nll:.4f} ± {score.stderr:.4f}"}))
