"""An export that needs duo-scale, in transformers. It runs the network and the sampler that duo-scale runs.

Exports extend PluginConfig, PluginForMaskedLM and PluginForCausalLM, so these names and this module's are
part of their format.
"""

import collections
import contextlib
import functools
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.utils import cached_file

from duo_scale.config.recipe import Recipe, Sampling
from duo_scale.config.validation import validate
from duo_scale.methods.base import Method
from duo_scale.models.hf_causal import HfNetwork
from duo_scale.models.network import Network
from duo_scale.models.parameters import assign_parameters, low_precision_names
from duo_scale.recipes.components import method_of, sampler_of
from duo_scale.recipes.plugins import load_published, publish
from duo_scale.recipes.resolve import choose_sampler
from duo_scale.registry.plugins import RECORD, PluginRecord, folder_of
from duo_scale.runtime.hardware import Numerics
from duo_scale.sampling.autoregressive import LeftToRight
from duo_scale.sampling.base import FREE, SampleBatch, Sampler, Vocabulary
from duo_scale.sampling.windows import SlidingWindows
from duo_scale.storage.store import Store, open_store
from duo_scale.tasks.drawing import sample_batch
from duo_scale.tasks.networks import empty_network
from duo_scale.tools.convert.generation import Request, generate_rows, refuse_options
from duo_scale.tools.convert.hub import CONFIG, PLUGIN_MODEL_TYPE, read_export_record
from duo_scale.tools.convert.layout import PREFIX
from duo_scale.tools.convert.modeling_duo_scale import (
    DuoScaleForCausalLM,
    DuoScaleForMaskedLM,
    DuoScaleModel,
)

# The options of `from_pretrained` that say where a model's files are.
_LOCATING = ("cache_dir", "force_download", "proxies", "token", "revision", "local_files_only", "subfolder")


class PluginConfig(PretrainedConfig):
    model_type = PLUGIN_MODEL_TYPE
    attribute_map: ClassVar = {"max_position_embeddings": "model_length"}


def _folder_with(ref: str, model: str | os.PathLike[str], options: dict[str, Any]) -> Store:
    """Returns the model's folder or, for a model on the hub, a local copy that has this plug-in."""
    locating = {name: options[name] for name in _LOCATING if options.get(name) is not None}
    record = Path(cached_file(model, f"{folder_of(ref)}/{RECORD}", **locating))
    for file in PluginRecord.read(open_store(str(record.parent)), RECORD).files:
        cached_file(model, f"{folder_of(ref)}/{file.name}", **locating)
    return open_store(str(record.parents[2]))


class PluginModel(DuoScaleModel):
    """What the causal model and the diffusion model share. The backbone is the plug-in's own network."""

    config_class = PluginConfig
    # The refs of the plug-ins that the export holds.
    plugins: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def from_pretrained(cls, name: str | os.PathLike[str], *arguments: Any, **options: Any) -> Any:
        for ref in cls.plugins:
            load_published([ref], _folder_with(ref, name, options))
        model, loading = super().from_pretrained(name, *arguments, **options | {"output_loading_info": True})
        if faults := [*loading["missing_keys"], *loading["mismatched_keys"]]:
            raise ValueError(f"the weights of {name} do not fit the plug-in's network: {min(faults)}")
        model._rebuild_backbone()
        return (model, loading) if options.get("output_loading_info") else model

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *arguments: Any, **options: Any
    ) -> None:
        if options.get("push_to_hub"):
            raise TypeError("that would upload the model without its plug-ins; call its push_to_hub instead")
        super().save_pretrained(save_directory, *arguments, **options)
        publish(self.plugins, open_store(os.fspath(save_directory)))

    def _new_backbone(self) -> Network:
        record = read_export_record(self.config.duo_scale, Path(CONFIG))
        # A recipe must name its text and tokenizer, which nothing here reads.
        data = {"train": "exported", "tokenizer": "exported", "length": self.config.model_length}
        tree = {"name": "exported", "data": data, "objective": record.objective, "model": record.model}
        self._recipe = validate(Recipe, tree | {"seed": record.seed, "plugins": self.plugins}, CONFIG)
        ids = Vocabulary(record.vocabulary, record.tokenizer.bos, self.config.mask_id, record.tokenizer.eos)
        self._method: Method = method_of(self._recipe, ids, record.token_counts)
        network = self._method.network()
        if isinstance(network, HfNetwork) and getattr(network.body.config, "tie_word_embeddings", False):
            # While transformers loads a model, those that it builds do not tie their own weights.
            network.output_layer.linear.weight = network.body.get_input_embeddings().weight
        first_names = {weight: name for name, weight in network.named_parameters()}
        self._tied_weights_keys = {
            PREFIX + name: PREFIX + first_names[weight]
            for name, weight in network.named_parameters(remove_duplicate=False)
            if name != first_names[weight]
        }
        self.config.tie_word_embeddings = bool(self._tied_weights_keys)
        return network

    def _init_weights(self, module: nn.Module) -> None:
        """The network has made its own starting weights."""

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """Is behind `to`, `bfloat16` and the like, which would also cast what must stay in float32."""
        before = {weight.dtype for weight in self.parameters()}
        super()._apply(*arguments, **options)
        if {weight.dtype for weight in self.parameters()} != before:
            self._rebuild_backbone()
        return self

    def _rebuild_backbone(self) -> None:
        """Moves the loaded weights into a new network, as transformers loses buffers and other constants."""
        weights = {name: weight.detach() for name, weight in self.backbone.named_parameters()}
        network = empty_network(self._method, self._recipe.seed)
        device = self.device
        numerics = Numerics(self.dtype)
        # As in duo-scale, only the units and the output layer multiply in a lower precision.
        in_float32 = weights.keys() - low_precision_names(network)
        assign_parameters(network, weights | {name: weights[name].float() for name in in_float32})
        network.tune(numerics)
        self.backbone = network.to(device).train(self.training)

    def _gives_token_logits(self) -> bool:
        return self._method.output == "logits"

    def _logits(
        self, tokens: Tensor, sigma: Tensor | None, present: Tensor | None, states: list[Tensor] | None
    ) -> Tensor:
        if self._method.has_continuous_latents:
            raise TypeError(f"the network of {self._method.title} reads no tokens, so it has only generate")
        if states is not None and self._method.block_layout:
            raise TypeError("a model with blocks reads each token twice, so it gives no hidden_states")
        alpha = None if sigma is None else sigma.double().neg().exp()
        if present is None or present.all():
            logits, *hidden = self._outputs(tokens, alpha, states is not None)
        else:
            logits, *hidden = self._outputs_with_padding(tokens, alpha, present.bool(), states is not None)
        if states is not None:
            states += hidden
        return logits

    def _outputs(self, tokens: Tensor, alpha: Tensor | None, with_states: bool) -> list[Tensor]:
        """Returns the logits and then, if asked, each unit's input and the stream that makes the logits."""
        states = []
        with contextlib.ExitStack() as hooks:
            for unit in self.backbone.units() if with_states else ():
                hooks.enter_context(unit.register_forward_pre_hook(lambda _, given: states.append(given[0])))
            if alpha is None:
                logits = self.backbone(tokens)
            elif layout := self._method.block_layout:
                # Each block is denoised with the tokens before it taken as clean.
                logits = layout.predict(self.backbone, tokens, tokens, alpha[:, None].expand(tokens.shape))
            else:
                logits = self.backbone(tokens, alpha)
        if with_states:
            states.append(logits.hidden)
        return [logits.at(slice(None)).unflatten(0, tokens.shape), *states]

    def _outputs_with_padding(
        self, tokens: Tensor, alpha: Tensor | None, present: Tensor, with_states: bool
    ) -> list[Tensor]:
        """Runs each row alone and without its padding, which gets 0. A network need not honour a mask."""
        rows = [
            self._outputs(tokens[row, is_present][None], None if alpha is None else alpha[[row]], with_states)
            for row, is_present in enumerate(present)
        ]
        joined = [torch.cat(parts, 1)[0] for parts in zip(*rows, strict=True)]
        return [
            values.new_zeros(*present.shape, *values.shape[1:]).index_put((present,), values)
            for values in joined
        ]

    def _generate_as_duo_scale(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        sampler = sampler_of(self._method, choose_sampler(options.pop("sampler", None), self._recipe))
        draw = functools.partial(self._draw_with, sampler, options.pop("greedy_tail", False))
        return generate_rows(self, draw, input_ids, attention_mask, options)

    def _draw_with(self, sampler: Sampler, greedy_tail: bool, request: Request) -> list[list[int]]:
        """Returns the texts that `duo-scale sample` draws from these starts."""
        seed = int(torch.randint(2**31, ())) if request.seed is None else request.seed
        options = {"steps": request.steps, "temperature": request.temperature, "top_p": request.top_p}
        settings = validate(
            Sampling, {**options, "count": 1, "seed": seed, "greedy_tail": greedy_tail}, "generate"
        )
        method = self._method
        layout = method.block_layout
        stop = request.ends[0] if request.ends and layout else None
        indices = torch.arange(len(request.prompts), device=self.device)
        batch = sample_batch(method, settings, indices, request.length, request.prompts, stop)
        if request.new_tokens is None:
            return self._run_sampler(sampler, batch).tolist()

        texts = [prompt + [FREE] * request.new_tokens for prompt in request.prompts]
        longest = max(map(len, texts))
        # With blocks, a network may go on beyond the rows that it was trained on.
        limit = (layout and method.architecture.max_positions) or request.length
        row_length = request.length if request.length <= longest and request.length < limit else None
        if layout and longest < limit:
            length = min(limit, layout.size * layout.count(longest))
            rows = self._run_sampler(sampler, replace(batch, length=length, row_length=row_length)).tolist()
            return [row[: len(text)] for row, text in zip(rows, texts, strict=True)]
        batch = replace(batch, given=tuple(map(tuple, texts)), length=limit, row_length=row_length)
        windows = SlidingWindows(batch, self.causal)
        for window in windows:
            windows.write_back(self._run_sampler(sampler, window))
            if stop is not None:
                windows.end_at(stop)
        return windows.texts

    def _run_sampler(self, sampler: Sampler, batch: SampleBatch) -> Tensor:
        (tokens,) = collections.deque(sampler.sample(self.backbone, batch), maxlen=1)
        return batch.impose(tokens)


class PluginForMaskedLM(PluginModel, DuoScaleForMaskedLM):
    """A denoiser of any process."""

    def generate(  # type: ignore[override]
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Samples with the method's own sampler, or with `sampler`. It also takes `greedy_tail`."""
        return self._generate_as_duo_scale(input_ids, attention_mask, **options)


class PluginForCausalLM(PluginModel, DuoScaleForCausalLM):
    """A left-to-right model."""

    def generate(self, *arguments: Any, **options: Any) -> Any:
        """Uses transformers' own `generate`, unless there is a `seed` or another sampler than the usual."""
        is_usual = type(self._method.row_sampler()) is LeftToRight
        if is_usual and not options.keys() & {"seed", "sampler"}:
            return super().generate(*arguments, **options)
        refuse_options("generate", {name: options.get(name) for name in ("steps", "greedy_tail")})
        options["steps"] = 1
        return self._generate_as_duo_scale(*arguments, **options)
