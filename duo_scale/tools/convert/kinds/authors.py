"""A built-in method on the DiT, in the authors' layout and with code that needs only transformers."""

from typing import Any

from duo_scale.config.recipe import QUOTED
from duo_scale.methods.base import Method
from duo_scale.models.dit import DiTShape
from duo_scale.models.parameters import WeightStream
from duo_scale.recipes.components import build, class_of
from duo_scale.registry.records import RunRecord
from duo_scale.tools.convert.examples import example_text, with_duo_scale, with_transformers
from duo_scale.tools.convert.hub import CODE, EXPORT_KEY, WEIGHTS
from duo_scale.tools.convert.kinds.base import ExportKind, backbone_file, standalone_code
from duo_scale.tools.convert.layout import ROTARY, FileStream, rotary_frequencies

_MODEL_TYPES = {"duo": "DUO", "ar": "DUO"}


class AuthorsExport(ExportKind):
    """The authors' tensors and keys, with a copy of modeling_duo_scale.py."""

    version = 3

    @staticmethod
    def suits(record: RunRecord) -> bool:
        recipe = record.recipe
        return (
            recipe.objective.kind not in QUOTED
            and recipe.model.kind == DiTShape.kind
            and not record.method.block
        )

    @property
    def _shape(self) -> DiTShape:
        return build(DiTShape, self.record.recipe.model)

    @property
    def _has_code(self) -> bool:
        """Whether the exported code can run the network, which it cannot with continuous latents."""
        return not self.record.method.has_continuous_latents

    def files(self, weights: WeightStream) -> FileStream:
        yield WEIGHTS, backbone_file(dict(weights) | {ROTARY: rotary_frequencies(self._shape)})
        if self._has_code:
            yield CODE, standalone_code(CODE).encode()

    def config(self) -> dict[str, Any]:
        method = self.record.recipe.objective
        shape = self._shape
        config = {
            "model_type": _MODEL_TYPES.get(method.kind, method.kind),
            "vocab_size": self.vocabulary,
            "model_length": self.record.recipe.data.length,
            "hidden_dim": shape.width,
            "cond_dim": shape.time_width,
            "n_blocks": shape.blocks,
            "n_heads": shape.heads,
            "dropout": shape.dropout,
        }
        if config["model_type"] == "DUO":
            config["causal"] = method.kind == "ar"
        else:
            config["time_conditioning"] = method.settings.get("time_conditioning", True)
        if shape.mixing:
            # The authors' code would load the other weights, and compute something else.
            config["model_type"] = EXPORT_KEY
        if not self._has_code:
            return config
        for_code = {"output": class_of(Method, method).output, "tie_word_embeddings": False}
        return self.remote_code_keys() | for_code | config

    def describe_network(self) -> str:
        shape = self._shape
        text = f"Depth {shape.blocks}, width {shape.width}, heads {shape.heads}"
        if shape.mixing:
            text += f", and local mixing over {shape.mixing} positions, which the paper's lacks"
        return text

    def usage(self) -> str:
        parts = [with_duo_scale(self.record)]
        if self._has_code:
            parts.append(f"Or, after `pip install torch transformers`, with the folder's own `{CODE}`:")
            parts.append(with_transformers(self.record, example_text(self.tokenizer), self.auto_kind))
        else:
            parts.append("`transformers` loads its tokenizer, but not its network.")
        return "\n\n".join(parts)
