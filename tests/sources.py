"""Tiny causal models of transformers with random weights, saved as a user's would be."""

import torch
import transformers

from duo_scale.data import tokenizer_backends
from tests.workbench import sentences

_LLAMA_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "max_position_embeddings": 40,
}
SIZES = {"gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 40}}
# SmolLM2 is a Llama with tied embeddings. Qwen has more embeddings than tokens.
FAMILIES = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {"tie_word_embeddings": False}),
    "smollm2": ("llama", {"tie_word_embeddings": True, "pad_token_id": 0}),
    "qwen2": ("qwen2", {"vocab_size": 290}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
}


def source_model(model_type, **changes):
    """Its weights are large enough for every token and position to matter."""
    settings = {"vocab_size": 283, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    settings |= SIZES.get(model_type, _LLAMA_SIZES) | changes
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **settings)
    )
    for parameter in model.parameters():
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.4)
    return model.eval()


def save_source(folder, model, chat_template=None):
    backend = tokenizer_backends.trained_bpe(sentences(200), 283)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=tokenizer_backends.END_OF_TEXT, chat_template=chat_template
    )
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)
