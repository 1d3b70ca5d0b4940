"""A checkpoint in this process: load it, sample from it, and score text."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from duo_scale.api.sampling import sampling_settings
from duo_scale.api.scoring import Evaluator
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
from duo_scale.evaluation.bound import (
    RowsInMemory,
    Score,
    estimate_bound,
    require_text_scored,
    without_repeats,
)
from duo_scale.evaluation.items import Item
from duo_scale.extras import require_extra
from duo_scale.models.head import Logits
from duo_scale.recipes.notebook import running_definitions
from duo_scale.recipes.plugins import load_plugin
from duo_scale.registry.catalog import Entry, Registry
from duo_scale.registry.results import ItemScore
from duo_scale.runtime.hardware import Numerics, choose_device
from duo_scale.runtime.world import World
from duo_scale.storage.store import Store, open_root
from duo_scale.tasks.drawing import cut_off, decode_tokens, draw
from duo_scale.tasks.forms import FormChooser
from duo_scale.tasks.items import scorer_of
from duo_scale.tasks.networks import load_network, method_in


@dataclass(frozen=True)
class Sample:
    """A generated text and its token ids."""

    text: str
    tokens: list[int]
    # Whether it is an answer that ran out of room before it ended.
    cut_off: bool = False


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
        self._run = entry.run
        self._tokenizer = entry.run.tokenizer()
        self._method = method_in(entry.run.record)
        self.mask = self._method.vocabulary.mask if self._method.has_mask_token else None
        self._rows_at_once = Resources().rows_at_once(self.length)

    @property
    def network(self) -> torch.nn.Module:
        """The network that this model runs, in evaluation mode and without gradients. It is not a copy."""
        return self._network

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
        guidance: float = 1.0,
    ) -> list[Sample]:
        """Returns the samples that `duo-scale sample` gives for the same settings."""
        settings = self._sampling(
            sampler,
            form,
            steps=steps,
            count=count,
            prompt=prompt,
            prompts=prompts,
            infill=infill,
            seed=seed,
            top_p=top_p,
            temperature=temperature,
            greedy_tail=greedy_tail,
            new_tokens=new_tokens,
            guidance=guidance,
        )
        return self._draw(settings)

    def denoise(self, *, steps: int = 32, **options: Any) -> list[Sample]:
        """Returns one sample's row after each network call. It takes `sample`'s options, except `count`."""
        rows: list[list[int]] = []
        self._draw(self._sampling(steps=steps, count=1, **options), lambda row: rows.append(row.tolist()))
        return [
            Sample("".join(decode_tokens(row, self._tokenizer, self._run.record.method)), row) for row in rows
        ]

    def _sampling(
        self, sampler: str | dict[str, Any] | None = None, form: FormChoice = "auto", **wanted: Any
    ) -> Sampling:
        settings = sampling_settings(self._run.record, sampler, self._plugins, **wanted)
        return self._forms(form).for_sampling(settings)

    def _forms(self, form: FormChoice) -> FormChooser:
        return FormChooser.of(self._run.record, self._root, form)

    def _draw(
        self, settings: Sampling, watch: Callable[[torch.Tensor], None] = lambda row: None
    ) -> list[Sample]:
        drawn = draw(self._network, self._run, settings, self._rows_at_once, self._world, watch=watch)
        return list(map(Sample, drawn.texts, drawn.tokens, cut_off(drawn.tokens, settings, self._run)))

    def encode(self, text: str) -> list[int]:
        """Returns the text as a row: BOS, its tokens and EOS."""
        (tokens,) = self._tokenizer.encode([self._tokenizer.without_bos_and_eos(text)])
        return [self._tokenizer.bos, *tokens, self._tokenizer.eos]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([*map(int, tokens)])

    @torch.no_grad()
    def probabilities(self, tokens: Sequence[int], alpha: float = 0.9) -> torch.Tensor:
        """Returns the denoiser's p [tokens, K] for a row at signal level α.

        For a causal model, each position has the probabilities of the next token.
        """
        method = self._method
        size = method.vocabulary.size
        device = self._world.device
        if method.output != "logits" or method.has_continuous_latents:
            raise UserError(f"the network of {method.title} does not turn tokens into probabilities")
        is_row = 0 < len(tokens) <= self.length and all(0 <= token < size for token in tokens)
        if not is_row or not 0 <= alpha <= 1:
            raise UserError(f"give 1 to {self.length} token ids below {size}, and an alpha from 0 to 1")
        row = torch.tensor([int(token) for token in tokens])
        if method.is_causal:
            logits = self._network(row[None].to(device))
        else:
            level = torch.tensor([max(alpha, LEAST_ALPHA)], dtype=torch.float64, device=device)
            logits = self._denoised(row[None].to(device), level)
        if self.mask is None:
            return logits.at(slice(None)).softmax(-1, dtype=torch.float32).cpu()
        p = logits.without(self.mask).at(slice(None)).softmax(-1, dtype=torch.float32).cpu()
        if not method.keeps_unmasked_tokens:
            return p
        # The network is never trained on an unmasked token, which stays as it is.
        return torch.where(row[:, None] == self.mask, p, torch.nn.functional.one_hot(row, size))

    def _denoised(self, rows: torch.Tensor, level: torch.Tensor) -> Logits:
        """With blocks, each is denoised given the ones before it as they stand."""
        if layout := self._network.block_layout:
            return layout.predict(self._network, rows, rows, level.expand(rows.shape))
        return self._network(rows, level)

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
        """Returns a strict bound for each text, given its own prompt or one prompt for all."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        prompts = [prompts] * len(texts) if isinstance(prompts, str) else list(prompts)
        if len(prompts) != len(texts):
            raise UserError(f"there are {len(prompts)} prompts for {len(texts)} texts")
        settings = validate(ItemScoring, {"draws": draws, "seed": seed}, "score")
        pairs = list(zip(prompts, texts, strict=True))
        found = self._evaluator(form, max_too_long).score_pairs(pairs, settings, "these texts")
        scores = []
        for number, (score, _) in enumerate(found, 1):
            if not score.tokens:
                raise UserError(f"text {number} has no tokens to score")
            nll = -score.log_likelihood / score.tokens
            scores.append(Score(nll, score.stderr / score.tokens, score.tokens, tokens_cut=score.tokens_cut))
        return scores

    def _evaluator(self, form: FormChoice, max_too_long: float) -> Evaluator:
        return Evaluator(self._run, self._forms(form), max_too_long, self._score, self._answer)

    def _answer(self, settings: Sampling) -> list[str]:
        return [sample.text for sample in self._draw(settings)]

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
        """Returns this model as `lm_eval.simple_evaluate` takes it.

        A diffusion model's likelihoods are bounds.
        """
        require_extra("lm_eval")
        settings = validate(HarnessSettings, {"draws": draws, "steps": steps, "seed": seed}, "lm-eval")
        return self._evaluator(form, max_too_long).lm_eval_adapter(settings)

    def score(
        self, text: str | Sequence[str], *, protocol: Protocol = "paper", draws: int = 32, seed: int = 0
    ) -> Score:
        """Returns the likelihood bound of one or more documents, packed as the training data was.

        What does not fill a row is scored as a shorter row, a length that the network never trained on.
        Absorbing diffusion leaves out a mask token that occurs in the text itself.
        """
        settings = validate(Scoring, {"protocol": protocol, "draws": draws, "seed": seed}, "score")
        texts = [text] if isinstance(text, str) else text
        documents = self._tokenizer.encode(
            [self._tokenizer.without_bos_and_eos(document) for document in texts]
        )
        if not any(documents):
            raise UserError("there is no text to score")
        # The last row's own EOS ends the last document.
        tokens = np.array([token for ids in documents for token in (*ids, self._tokenizer.eos)][:-1])
        rest = len(tokens) % (self.length - 2)
        whole = len(tokens) - rest
        parts = []
        if whole:
            parts.append(frame(tokens[:whole], self.length, self._tokenizer))
        if rest:
            parts.append(frame(tokens[whole:], rest + 2, self._tokenizer))
        # With one seed the two parts would get the same noise, and their errors would not be independent.
        seeds = settings.seed, derive_seed(settings.seed, "shorter row")
        scores = [
            estimate_bound(
                self._network,
                self._method.bound(settings.protocol),
                RowsInMemory(part),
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
    """Loads a checkpoint into this process.

    `ref` is RUN, RUN@STEP or RUN@best. `root` defaults to DUO_SCALE_ROOT, and then to ./duo-store.
    """
    registry = Registry(open_root(root))
    with running_definitions():
        loaded = [load_plugin(plugin) for plugin in plugins]
        return Model(registry.resolve(ref), registry.root, device, loaded)
