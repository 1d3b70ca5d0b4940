"""A checkpoint in this process: load it, sample from it, and score text."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from duo_scale.config.recipe import (
    MAX_TOO_LONG,
    FormChoice,
    HarnessSettings,
    ItemScoring,
    Protocol,
    Resources,
    Sampling,
    Scoring,
)
from duo_scale.config.validation import validate
from duo_scale.data.packing import frame
from duo_scale.diffusion.noise import derive_seed
from duo_scale.diffusion.schedule import LEAST_ALPHA
from duo_scale.errors import UserError
from duo_scale.evaluation.bound import Score, estimate_bound, require_text_scored, without_repeats
from duo_scale.evaluation.items import Item
from duo_scale.recipes.plugins import load_plugin
from duo_scale.recipes.resolve import choose_sampler
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.records import ItemScore
from duo_scale.runtime.extras import require_extra
from duo_scale.runtime.hardware import Numerics, choose_device
from duo_scale.runtime.world import World
from duo_scale.storage.store import Store, open_root
from duo_scale.tasks.drawing import cut_off, draw, spelt
from duo_scale.tasks.forms import FormChooser
from duo_scale.tasks.items import framing_of, require_few_cuts, scorer_of
from duo_scale.tasks.networks import load_network, method_in


@dataclass(frozen=True)
class Sample:
    text: str
    tokens: list[int]
    # Whether it is an answer that ran out of room before it ended.
    cut_off: bool = False


class _Rows:
    def __init__(self, tokens: np.ndarray) -> None:
        self._tokens = tokens
        self.rows, self.length = tokens.shape

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._tokens[start:stop]


class Model:
    """A checkpoint's averaged weights and its tokenizer. Get one from `load`: the constructor is private."""

    def __init__(self, entry: Entry, root: Store, device: str, plugins: Sequence[str] = ()) -> None:
        self._root = root
        self._plugins = plugins
        self.ref = entry.ref
        self.length = entry.run.record.recipe.data.length
        self._world = World(choose_device(device), alone=True)
        numerics = Numerics.choose(self._world.device, precision="auto", compile="none")
        self.precision = numerics.precision
        self._network, self.weights_sha256 = load_network(entry, self._world.device, numerics)
        self._run, self._tokenizer, self._method = (
            entry.run,
            entry.run.tokenizer(),
            method_in(entry.run.record),
        )
        self.mask = self._method.vocabulary.mask if self._method.process == "absorbing" else None
        self._rows_at_once = Resources().rows_at_once(self.length)

    def __repr__(self) -> str:
        return f"<duo_scale.Model {self.ref}>"

    def sample(
        self,
        *,
        steps: int = 32,
        count: int = 1,
        prompt: str = "",
        prompts: Sequence[str] = (),
        infill: str = "",
        seed: int = 0,
        top_p: float = 1.0,
        greedy_tail: bool = False,
        sampler: str | dict[str, Any] | None = None,
        temperature: float = 1.0,
        new_tokens: int | None = None,
        form: FormChoice = "auto",
    ) -> list[Sample]:
        """The samples that `duo-scale sample` gives for the same settings."""
        wanted = {"steps": steps, "count": count, "prompt": prompt, "prompts": prompts, "infill": infill}
        wanted |= {"seed": seed, "top_p": top_p, "temperature": temperature, "greedy_tail": greedy_tail}
        return self._draw(self._sampling(sampler, form, new_tokens=new_tokens, **wanted))

    def denoise(self, *, steps: int = 32, **options: Any) -> list[Sample]:
        """The row of one sample after each network call. The options are those of `sample`, but `count`."""
        rows = list[list[int]]()
        self._draw(self._sampling(steps=steps, count=1, **options), lambda row: rows.append(row.tolist()))
        return [Sample("".join(spelt(row, self._tokenizer, self._run.record.method)), row) for row in rows]

    def _sampling(
        self, sampler: str | dict[str, Any] | None = None, form: FormChoice = "auto", **wanted: Any
    ) -> Sampling:
        chosen = choose_sampler(sampler, self._run.record.recipe, self._plugins)
        return self._forms(form).for_sampling(validate(Sampling, {**wanted, "sampler": chosen}, "sample"))

    def _forms(self, form: FormChoice) -> FormChooser:
        return FormChooser.of(self._run.record, self._root, form)

    def _draw(
        self, settings: Sampling, watch: Callable[[torch.Tensor], None] = lambda row: None
    ) -> list[Sample]:
        drawn = draw(self._network, self._run, settings, self._rows_at_once, self._world, watch=watch)
        return list(map(Sample, drawn.texts, drawn.tokens, cut_off(drawn.tokens, settings, self._run)))

    def encode(self, text: str) -> list[int]:
        """The text as a row: BOS, its tokens and EOS."""
        (tokens,) = self._tokenizer.encode([self._tokenizer.without_bos_and_eos(text)])
        return [self._tokenizer.bos, *tokens, self._tokenizer.eos]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([*map(int, tokens)])

    @torch.no_grad()
    def probabilities(self, tokens: Sequence[int], alpha: float = 0.9) -> torch.Tensor:
        """The denoiser's p [tokens, K] for a row at signal level α. A causal model's is of the next token."""
        method, size, device = self._method, self._method.vocabulary.size, self._world.device
        if method.output != "logits" or method.process == "gaussian":
            raise UserError(f"the network of {method.title} does not turn tokens into probabilities")
        if not (
            0 < len(tokens) <= self.length and all(0 <= token < size for token in tokens) and 0 <= alpha <= 1
        ):
            raise UserError(f"give 1 to {self.length} token ids below {size}, and an alpha from 0 to 1")
        level = torch.tensor([max(alpha, LEAST_ALPHA)], dtype=torch.float64, device=device)
        logits = self._network(
            torch.tensor([[*map(int, tokens)]], device=device), *[level] * (not method.is_causal)
        )
        if self.mask is None:
            return logits.at(slice(None)).softmax(-1, dtype=torch.float32).cpu()
        # The network is never trained on a token in plain sight, which stays as it is.
        p = logits.without(self.mask).at(slice(None)).softmax(-1, dtype=torch.float32).cpu()
        row = torch.tensor([*map(int, tokens)])
        return torch.where(row[:, None] == self.mask, p, torch.nn.functional.one_hot(row, size))

    def score_each(
        self,
        texts: Sequence[str],
        *,
        prompts: str | Sequence[str] = "",
        draws: int = 128,
        seed: int = 0,
        form: FormChoice = "auto",
        max_too_long: float = MAX_TOO_LONG,
    ) -> list[Score]:
        """A strict bound for each text on its own: after its prompt, or after the one prompt of them all."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        prompts = [prompts] * len(texts) if isinstance(prompts, str) else list(prompts)
        if len(prompts) != len(texts):
            raise UserError(f"there are {len(prompts)} prompts for {len(texts)} texts")
        settings = self._forms(form).for_scoring(
            validate(ItemScoring, {"draws": draws, "seed": seed}, "score")
        )
        framing = framing_of(self._run, settings.form)
        grouping = framing.grouped_as_trained(list(zip(prompts, texts, strict=True)))
        require_few_cuts(framing, max_too_long, grouping.items, "these texts")
        scores = grouping.by_pair(self._score(grouping.items, settings))
        if empty := [number for number, each in enumerate(scores, 1) if not each.tokens]:
            raise UserError(f"text {empty[0]} has no tokens to score")
        return [
            Score(
                -each.log_likelihood / each.tokens,
                each.stderr / each.tokens,
                each.tokens,
                tokens_cut=each.tokens_cut,
            )
            for each in scores
        ]

    def _score(self, items: list[Item], settings: ItemScoring) -> list[list[ItemScore]]:
        return scorer_of(self._network, self._run, settings, self._rows_at_once, self._world)(items)

    def for_lm_eval(
        self,
        *,
        draws: int = 128,
        steps: int = 32,
        seed: int = 0,
        form: FormChoice = "auto",
        max_too_long: float = MAX_TOO_LONG,
    ) -> Any:
        """This model as `lm_eval.simple_evaluate` takes it. A diffusion model's likelihoods are bounds."""
        require_extra("lm_eval")
        from duo_scale.evaluation.harness import Adapter

        settings = validate(HarnessSettings, {"draws": draws, "steps": steps, "seed": seed}, "lm-eval")
        forms = self._forms(form).fixed()
        settings = forms.for_harness(settings)
        return Adapter(
            lambda items: self._score(items, forms.for_scoring(settings.scoring)),
            lambda sampling: [each.text for each in self._draw(forms.for_sampling(sampling))],
            functools.partial(require_few_cuts, framing_of(self._run, settings.form), max_too_long),
            settings,
        )

    def score(
        self, text: str | Sequence[str], *, protocol: Protocol = "paper", draws: int = 32, seed: int = 0
    ) -> Score:
        """The likelihood bound of a document, or of several, packed into rows as the training data was.

        What does not fill a row is scored as a shorter row, a length that the network never trained on.
        Absorbing diffusion leaves out a mask token that the text spells.
        """
        settings = validate(Scoring, {"protocol": protocol, "draws": draws, "seed": seed}, "score")
        texts = [text] if isinstance(text, str) else text
        documents = self._tokenizer.encode([self._tokenizer.without_bos_and_eos(each) for each in texts])
        if not any(documents):
            raise UserError("there is no text to score")
        # The last row's own EOS ends the last document.
        tokens = np.array([token for ids in documents for token in (*ids, self._tokenizer.eos)][:-1])
        whole = len(tokens) - len(tokens) % (self.length - 2)
        parts = [
            frame(part, length, self._tokenizer)
            for part, length in ((tokens[:whole], self.length), (tokens[whole:], len(tokens) - whole + 2))
            if len(part)
        ]
        # With one seed the two parts would get the same noise, and their errors would not be independent.
        seeds = settings.seed, derive_seed(settings.seed, "shorter row")
        scores = [
            estimate_bound(
                self._network,
                self._method.bound(settings.protocol),
                _Rows(part),
                without_repeats(settings, self._method).model_copy(update={"seed": own_seed}),
                self._rows_at_once,
                self._world,
            )
            for part, own_seed in zip(parts, seeds, strict=False)
        ]
        total = sum(score.tokens for score in scores)
        nll = sum(score.nll * score.tokens for score in scores) / total
        stderr = math.hypot(*(score.stderr * score.tokens for score in scores)) / total
        score = Score(nll, stderr, total, sum(score.tokens_left_out for score in scores))
        # The EOS between two documents is no more their text than a row's own is.
        require_text_scored(score, 2 * sum(map(len, parts)) + len(documents) - 1)
        return score


def load(
    ref: str,
    root: str | os.PathLike[str] | None = None,
    *,
    device: str = "auto",
    plugins: Sequence[str | os.PathLike[str]] = (),
) -> Model:
    """`ref` is RUN, RUN@STEP or RUN@best. `root` defaults to DUO_SCALE_ROOT, and then to ./duo-store."""
    registry = Registry(open_root(root))
    return Model(registry.resolve(ref), registry.root, device, [load_plugin(each) for each in plugins])
