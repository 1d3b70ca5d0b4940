"""A built-in method on the network `hf`, as the source's own architecture with any LoRA merged."""

import json
from collections.abc import Sequence
from typing import Any, cast

import safetensors.torch
from torch import Tensor

from duo_scale.models.hf_causal import HfCausal, HfNetwork
from duo_scale.models.parameters import WeightStream
from duo_scale.registry.records import RunRecord
from duo_scale.registry.run import Run
from duo_scale.registry.weights import in_files
from duo_scale.storage.store import Store
from duo_scale.tasks.networks import meta_network, method_in
from duo_scale.tools.convert.examples import distillation_advice, example_text, with_transformers
from duo_scale.tools.convert.hub import CODE, EXPORT_KEY, INDEX, WEIGHTS
from duo_scale.tools.convert.kinds.base import ExportKind, standalone_code
from duo_scale.tools.convert.layout import FileStream, Weights
from duo_scale.tools.convert.source_model import source_of

_GENERATION_CONFIG = "generation_config.json"
# These keys of the source's config.json are about its place, its code or its use. It may be an export too.
_LEFT_OUT = {"_name_or_path", "auto_map", "task_specific_params", "blocks", EXPORT_KEY}
# peft's names for a layer's weight, and for the two halves of its adapter.
_ADAPTED = (".base_layer.weight", ".lora_A.default.weight", ".lora_B.default.weight")


class HfExport(ExportKind):
    """Shards under transformers' own names. With blocks, a subclass brings the sampler."""

    def __init__(self, run: Run, root: Store, plugins: Sequence[str] = ()) -> None:
        import transformers

        super().__init__(run, root, plugins)
        self._method = method_in(self.record)
        self._settings = cast(HfCausal, self._method.architecture)
        self._network = cast(HfNetwork, meta_network(self._method))
        config_class = type(self._settings.transformers_config())
        self._class_name: str = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class].__name__
        # The exported tensors, on the meta device.
        self._empty = dict(self._merged(iter(sorted(self._network.named_parameters()))))

    @staticmethod
    def suits(record: RunRecord) -> bool:
        return bool(source_of(record.recipe.model)) and not record.recipe.objective.plugin

    def parameters(self, in_checkpoint: int) -> int:
        return sum(weight.numel() for weight in self._empty.values())

    def files(self, weights: WeightStream) -> FileStream:
        count = sum(1 for _ in in_files(self._empty))
        weight_map: dict[str, str] = {}
        for number, shard in enumerate(in_files(self._merged(weights)), 1):
            name = WEIGHTS if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            weight_map |= dict.fromkeys(shard, name)
            yield name, safetensors.torch.save(shard, {"format": "pt"})
        if count > 1:
            size = sum(weight.nbytes for weight in self._empty.values())
            yield INDEX, _json_file({"metadata": {"total_size": size}, "weight_map": weight_map})
        padding = self.tokenizer.padding if self.tokenizer.pad is None else self.tokenizer.pad
        yield _GENERATION_CONFIG, _json_file(self._special_ids() | {"pad_token_id": padding})
        if self.record.method.block:
            # Under the source's name it keeps whatever transformers and other libraries look up by that.
            subclass = f"class {self._class_name}(BlockGenerationMixin, transformers.{self._class_name}):"
            yield CODE, f"{standalone_code('block_generation.py')}\n\n{subclass}\n    pass\n".encode()

    def _merged(self, weights: WeightStream) -> WeightStream:
        """Yields the weights under transformers' names. An adapter comes just after its layer's weight."""
        waiting: Weights = {}
        for name, weight in weights:
            if not name.endswith(_ADAPTED):
                yield self._source_name(name), weight
                continue
            waiting[name] = weight
            layer = name.removesuffix(next(ending for ending in _ADAPTED if name.endswith(ending)))
            parts = [layer + ending for ending in _ADAPTED]
            if all(part in waiting for part in parts):
                yield self._source_name(parts[0]), self._with_adapter(layer, *map(waiting.pop, parts))

    def _source_name(self, name: str) -> str:
        source_name = self._network.source_name(name)
        assert source_name is not None, f"{name} is of an adapter that cannot be merged"
        return source_name

    def _with_adapter(self, layer: str, weight: Tensor, down: Tensor, up: Tensor) -> Tensor:
        adapted: Any = self._network.get_submodule(layer)
        change = up @ down * adapted.scaling["default"]
        # GPT-2 holds its weights transposed.
        return (weight + (change.T if adapted.fan_in_fan_out else change)).contiguous()

    def _special_ids(self) -> dict[str, int]:
        return {"bos_token_id": self.tokenizer.bos, "eos_token_id": self.tokenizer.eos}

    def config(self) -> dict[str, Any]:
        published = json.loads(self._settings.config)
        config = {key: value for key, value in published.items() if key not in _LEFT_OUT}
        config |= self._special_ids() | {
            "architectures": [self._class_name],
            "vocab_size": self.vocabulary,
            # As in training, where no embedding is held back as that of padding.
            "pad_token_id": None,
            "dtype": "float32",
            # Older releases of transformers have this name for it.
            "torch_dtype": "float32",
        }
        method = self.record.method
        if not method.block:
            return config
        length = self.record.recipe.data.length
        return config | {
            "auto_map": {"AutoModelForCausalLM": f"{CODE.removesuffix('.py')}.{self._class_name}"},
            "model_length": length,
            "mask_token_id": self.tokenizer.mask if method.has_mask_token else None,
            "output": self._method.output,
            "blocks": {
                "size": method.block,
                "steps": method.usual_steps,
                "causal_layers": int(self._settings.causal_share * len(self._network.units())),
                "max_positions": self._settings.max_positions or length,
            },
        }

    def describe_network(self) -> str:
        rank = self._settings.lora
        return f"{self._class_name}, with LoRA of rank {rank} merged" if rank else self._class_name

    def usage(self) -> str:
        has_code = bool(self.record.method.block)
        example = with_transformers(self.record, example_text(self.tokenizer), "CausalLM", has_code)
        if not has_code:
            return f"It is an ordinary causal model. After `pip install torch transformers`:\n\n{example}"
        parts = [
            f"After `pip install torch transformers`, with the sampler in the folder's own `{CODE}`:",
            example,
            "`generate` writes a block at a time, in `steps` network calls for each, and stops at EOS. "
            "It also takes `max_new_tokens`, `temperature`, `top_p`, `do_sample` and `streamer`.",
            *distillation_advice(self.record),
            "**Without `trust_remote_code=True`** the same weights load, with no warning, as a plain "
            f"`{self._class_name}` that writes one token at a time. So they do in any other program that "
            "knows that architecture. They were not trained for that, and the measurements below do not "
            "describe it.",
        ]
        return "\n\n".join(parts)


def _json_file(content: dict[str, Any]) -> bytes:
    return json.dumps(content, indent=1).encode()
