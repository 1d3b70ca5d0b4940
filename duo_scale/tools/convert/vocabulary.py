"""The tokenizer of an imported model, and the files that an exported one needs."""

import dataclasses
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tokenizers

from duo_scale.data.chat_template import ChatTemplate
from duo_scale.data.numerals import numerals
from duo_scale.data.tokenizer import Tokenizer, is_trained, load_pretrained
from duo_scale.errors import UserError
from duo_scale.methods.base import Method
from duo_scale.recipes.components import vocabulary_of
from duo_scale.tools.convert.hub import CONFIG, read_json
from duo_scale.tools.convert.layout import ExportedTokenizer, ModelFiles

log = logging.getLogger(__name__)

DEFINITION = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_VOCABULARIES = (DEFINITION, "vocab.json", "vocab.txt")
TOKENIZER_FILES = (*_VOCABULARIES, _SETTINGS, "merges.txt", "special_tokens_map.json", "added_tokens.json")

# The tokenizers of the authors' published models, by the size of the network's vocabulary.
_PUBLISHED = {50258: "openai-community/gpt2", 30522: "google-bert/bert-base-uncased"}
_PADDING = "[PAD]"


def choose_tokenizer(
    asked: str | None, found: ModelFiles, source: str, method: type[Method], size: int
) -> Tokenizer:
    """Returns a tokenizer for a network with `size` ids: the one asked for, the model's own, or a guess."""
    folder = found.folder
    if asked is not None:
        if is_trained(asked):
            raise UserError(
                f"--tokenizer {asked} would be a new one; name the one the model was trained with"
            )
        candidates = _interpretations(asked)
    elif folder and found.exported and (folder / DEFINITION).exists():
        candidates = iter([_load_exported(folder / DEFINITION, found.exported.tokenizer)])
    elif folder and any((folder / name).exists() for name in _VOCABULARIES):
        candidates = _interpretations_in(folder, source)
        if size in _PUBLISHED:
            # With its padding GPT-2's is the tokenizer of the paper's recipes, which can then distil it.
            candidates = iter(sorted(candidates, key=lambda tokenizer: tokenizer.size != size))
    elif size in _PUBLISHED:
        log.info("%s has no tokenizer; its %d ids are taken for %s's.", source, size, _PUBLISHED[size])
        candidates = _interpretations(_PUBLISHED[size])
    else:
        log.warning(
            "%s has no tokenizer, so it takes only token ids, and its tokens are shown as their numbers. "
            "To read and write text, import it with --tokenizer.",
            source,
        )
        # The authors' Transformer shares MDLM's vocabulary.
        return _numerals(size, method.has_mask_token or method.is_causal)
    sizes = []
    for tokenizer in candidates:
        if size == vocabulary_of(method, tokenizer).size:
            if found.exported and found.exported.trained_on_pairs:
                # Whichever tokenizer is named, the model is asked as it was trained.
                return dataclasses.replace(tokenizer, chat_template=found.exported.tokenizer.chat_template)
            return tokenizer
        sizes.append(tokenizer.size)
    raise UserError(
        f"the tokenizer {tokenizer.name} has {sizes[0]} tokens, but the network of {source} has {size}; "
        "give the one it was trained with as --tokenizer"
    )


def _interpretations(name: str) -> Iterator[Tokenizer]:
    """Yields the tokenizer with and without a padding token, as a model may have been trained either way.

    It comes first as a recipe would load it, so that a recipe with that name can distil the model.
    """
    yield load_pretrained(name)
    plain = load_pretrained(name, add_padding=False)
    yield plain
    # A lone tokenizer.json is not given the authors' padding as it loads.
    backend = tokenizers.Tokenizer.from_str(plain.definition)
    backend.add_special_tokens([_PADDING])
    yield dataclasses.replace(plain, definition=backend.to_str())


def _interpretations_in(folder: Path, name: str) -> Iterator[Tokenizer]:
    """Yields the interpretations of the tokenizer in a model's folder, under the given name."""
    # The files are copied away from config.json, whose code transformers would ask to run.
    with tempfile.TemporaryDirectory() as scratch:
        present = [file for file in TOKENIZER_FILES if (folder / file).exists()]
        for file in present:
            shutil.copyfile(folder / file, Path(scratch, file))
        # The hub's GPT-2 and BERT leave their class and special tokens for config.json to imply.
        settings = read_json(folder / _SETTINGS) if _SETTINGS in present else {}
        is_described = bool(settings.keys() & {"tokenizer_class", "eos_token", "sep_token"})
        is_alone = DEFINITION in present and not is_described
        if DEFINITION not in present and "tokenizer_class" not in settings:
            family = "bert" if "vocab.txt" in present else "gpt2"
            Path(scratch, CONFIG).write_text(json.dumps({"model_type": family}))
        try:
            for tokenizer in _interpretations(str(Path(scratch, DEFINITION)) if is_alone else scratch):
                yield dataclasses.replace(tokenizer, name=name)
        except UserError as error:
            raise UserError(str(error).replace(scratch, str(folder))) from None


def _load_exported(file: Path, exported: ExportedTokenizer) -> Tokenizer:
    try:
        definition = file.read_bytes().decode("utf-8-sig")
        tokenizer = Tokenizer(
            exported.name, definition, exported.bos, exported.eos, exported.pad, exported.chat_template
        )
        if max(exported.bos, exported.eos, exported.pad or 0) >= tokenizer.size:
            raise ValueError("it lacks the ids that begin and end a text")
    # The library raises bare Exception.
    except Exception as error:
        raise UserError(f"cannot load the tokenizer {file}: {error}") from None
    return tokenizer


def _numerals(size: int, has_mask: bool) -> Tokenizer:
    """Returns a tokenizer that decodes each id as its number."""
    if size < (3 if has_mask else 2):
        raise UserError(f"a vocabulary of {size} is too small for a model")
    return Tokenizer(f"numerals:{size}", numerals(size, has_mask).to_str(), 0, 0)


def _template_for_transformers(template: ChatTemplate, bos: str) -> str | list[dict[str, str]]:
    """Returns the chat template in transformers' form, made to begin with BOS as every row does."""
    # The export names a bos_token, which the tokenizer may have lacked.
    exported = template.model_copy(update={"special_tokens": template.special_tokens | {"bos_token": bos}})
    has_bos = exported.renderer().prompt([{"role": "user", "content": "?"}], ()).startswith(bos)
    # The line break after a comment is not written, and the template's own first line stays a line.
    start = "" if has_bos else "{{ bos_token }}{# Every row begins with BOS. #}\n"
    if template.sources.keys() == {"default"}:
        return start + template.sources["default"]
    return [{"name": name, "template": start + source} for name, source in template.sources.items()]


def tokenizer_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    """Returns the files that transformers' AutoTokenizer reads, by their names."""
    vocabulary = tokenizer.vocabulary()
    tokens = {id: token for token, id in vocabulary.items()}
    settings: dict[str, object] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # transformers 4 would add token_type_ids, which its generate refuses.
        "model_input_names": ["input_ids", "attention_mask"],
        "bos_token": tokens[tokenizer.bos],
        "eos_token": tokens[tokenizer.eos],
        # With none named, loading the folder in a recipe would add one and change the vocabulary.
        "pad_token": next((pad for pad in (_PADDING, "<pad>") if pad in vocabulary), tokens[tokenizer.eos]),
    }
    if tokens.get(tokenizer.mask, _PADDING) != _PADDING:
        settings["mask_token"] = tokens[tokenizer.mask]
    if tokenizer.pad is not None:
        settings["pad_token"] = tokens[tokenizer.pad]
    if tokenizer.chat_template:
        settings = tokenizer.chat_template.special_tokens | settings
        settings["chat_template"] = _template_for_transformers(tokenizer.chat_template, tokens[tokenizer.bos])
    definition = tokenizer.definition
    if tokenizer.takes_only_ids:
        # The stored definition may be an older one, with which transformers would read any word as 0.
        definition = numerals(tokenizer.size, has_mask=tokenizer.mask < tokenizer.size).to_str()
    return {DEFINITION: definition.encode(), _SETTINGS: json.dumps(settings, indent=1).encode()}
