"""Hugging Face models: copying one into the root, and running a causal one. None of their code is run."""

import functools
import hashlib
import json
import os
from dataclasses import dataclass, replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from duo_scale.config.recipe import Protocol
from duo_scale.data.downloads import download_pretrained
from duo_scale.data.shards import Dataset
from duo_scale.data.tokenizer import Tokenizer, load_pretrained
from duo_scale.errors import DownloadError, UserError, first_line
from duo_scale.evaluation.generative import Judge, next_token_losses
from duo_scale.methods.autoregressive import predicted_tokens
from duo_scale.methods.base import Batch, Bound
from duo_scale.registry.hf_model import RECORD, HfModel, HfRecord, context_in
from duo_scale.registry.weights import in_files
from duo_scale.storage.records import Blob
from duo_scale.storage.store import Store

_USUAL_CONTEXT = 1024


def copy_model(name: str, store: Store) -> None:
    """Downloads a causal model and its tokenizer, checks them, and stores them."""
    model = download(name, "AutoModelForCausalLM", "causal language model")
    _require_causal(model, name)
    tokenizer = load_pretrained(name, add_padding=False)
    if tokenizer.size > model.get_input_embeddings().weight.shape[0]:
        raise UserError(
            f"the tokenizer of {name} has {tokenizer.size} tokens, which is more than the model has"
        )
    store.create(RECORD, store_files(model, name, tokenizer, store).encode())


def store_files(model: Any, name: str, tokenizer: Tokenizer, store: Store) -> HfRecord:
    """Stores a model's weights and tokenizer, and returns the record whose writing completes the copy."""
    # Copies, as safetensors refuses tied weights.
    files = (
        {key: tensor.clone().contiguous() for key, tensor in file.items()}
        for file in in_files(model.state_dict())
    )
    weights = [
        Blob.write(store, f"weights-{number}.safetensors", safetensors.torch.save(tensors))
        for number, tensors in enumerate(files)
    ]
    config = model.config.to_json_string(use_diff=False)
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    # XLNet states -1, for no limit.
    fallback_context = stated if stated and stated > 0 else _USUAL_CONTEXT
    return HfRecord(
        name=name,
        config=config,
        context=context_in(config) or fallback_context,
        tokenizer=replace(tokenizer, pad=None, chat_template=None).save(store, "tokenizer.json"),
        weights=weights,
        files_sha256=hashlib.sha256("".join(file.sha256 for file in weights).encode()).hexdigest(),
        parameters=model.num_parameters(),
    )


def download(name: str, loader: str, what: str) -> Any:
    """Loads a model with the transformers class named `loader`. Errors call the model a `what`."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    path = os.path.expanduser(name)
    from_pretrained = getattr(transformers, loader).from_pretrained
    load = functools.partial(from_pretrained, path, trust_remote_code=False, output_loading_info=True)
    try:
        model, loading = download_pretrained(path, ["model.safetensors"], load)
    except DownloadError:
        raise
    # The libraries raise many kinds.
    except Exception as error:
        raise UserError(f"cannot load {name} as a {what}: {first_line(error)}") from None
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"{name} has no weights for {missing[0]}, so it is not a whole {what}")
    return model


def _require_causal(model: Any, name: str) -> None:
    try:
        with torch.no_grad():
            probe = torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 7, 8, 9]])
            first, second = model(probe, use_cache=False).logits[:, :3].float()
    except Exception as error:
        raise UserError(f"cannot run {name} on tokens alone: {first_line(error)}") from None
    # transformers loads BERT as a causal model too, and it would then read the answers.
    if (first - second).abs().max() > 1e-2 * first.abs().max():
        raise UserError(f"{name} looks at later tokens, so it is not a causal language model")


def load_judge(hf_model: HfModel, device: torch.device) -> Judge:
    """Loads the root's copy of a Hugging Face model as a judge, in float32 on any device."""
    import transformers

    transformers.utils.logging.disable_progress_bar()
    record = hf_model.record
    weights = hf_model.weights()
    settings = json.loads(record.config)
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model = architecture.from_pretrained(None, config=config, state_dict=weights).to(device, torch.float32)

    def losses(tokens: Tensor) -> Tensor:
        return next_token_losses(model(tokens[None], use_cache=False).logits[0], tokens)

    def features(tokens: Tensor) -> Tensor:
        return model.base_model(tokens[None], use_cache=False).last_hidden_state[0, -1]

    tokenizer = hf_model.tokenizer()
    return Judge(record.name, record.files_sha256, tokenizer, record.context, model, losses, features)


def require_readable(hf_model: HfModel, data: Dataset) -> None:
    """Refuses rows that are too long, or whose ids mean something else to the model. Extra ids are fine."""
    record = hf_model.record
    if not hf_model.tokenizer().vocabulary().items() <= data.tokenizer().vocabulary().items():
        raise UserError(
            f"{record.name} cannot read these rows: they were prepared with {data.manifest.tokenizer}, "
            f"and it uses {record.tokenizer}. Give the text itself as --data"
        )
    if data.has_pairs:
        raise UserError(f"{record.name} is scored on text, and these rows are prompts with responses")
    if data.length > record.context:
        raise UserError(
            f"{record.name} reads at most {record.context} tokens, and the rows have {data.length}"
        )


@dataclass(frozen=True)
class HfLikelihood(Bound):
    """A causal Hugging Face model's exact loss, in the form that `estimate_bound` takes."""

    protocol: Protocol

    def loss(self, model: Judge, batch: Batch) -> tuple[Tensor, Tensor]:
        # A token that the model lacks has no embedding; the nearest thing to padding is the end of a text.
        tokens = torch.where(batch.tokens < model.tokenizer.size, batch.tokens, model.tokenizer.eos)
        rows = torch.stack([model.losses(row).sum() for row in tokens])
        rows /= predicted_tokens(tokens.shape[1], self.protocol)
        return (rows * batch.weights).sum(), rows
