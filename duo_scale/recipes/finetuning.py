"""What a recipe takes over from the model that it fine-tunes."""

import logging
from collections.abc import Callable
from typing import Any

from duo_scale.config.overrides import merge
from duo_scale.config.recipe import RUN_NAME
from duo_scale.config.yaml_files import Tree
from duo_scale.data.tokenizer import RUN_TOKENIZER_PREFIX
from duo_scale.errors import UserError
from duo_scale.models.hf_causal import HfCausal
from duo_scale.recipes.notebook import is_from_notebook
from duo_scale.recipes.plugins import load_plugin
from duo_scale.recipes.resolve import plugins_named
from duo_scale.registry.catalog import Entry, Registry, run_of
from duo_scale.registry.sweeps import SweepFolder

log = logging.getLogger(__name__)


def under_init_from(tree: Tree) -> Tree:
    """Returns a recipe without its network, tokenizer and length, which a later init_from decides."""
    model = tree.get("model")
    is_converted = isinstance(model, dict) and model.get("kind") == HfCausal.kind
    if not (names_tokenizer(tree) or is_converted):
        return tree
    data = {key: value for key, value in tree.get("data", {}).items() if key not in ("tokenizer", "length")}
    return {key: value for key, value in tree.items() if key != "model"} | {"data": data}


def inherit(tree: Tree, open_registry: Callable[[], Registry], teacher: str | None) -> Tree:
    """Fills in what the recipe leaves open from init_from or, with no tokenizer, from the teacher."""
    init_from = tree.get("init_from")
    if init_from:
        parent = _parent(str(init_from), str(tree.get("name")), open_registry())
        tree = tree | {"init_from": parent.ref}
    elif teacher and not names_tokenizer(tree):
        parent = open_registry().resolve(teacher)
    else:
        data = tree.get("data")
        if isinstance(data, dict) and not data.keys() & {"tokenizer", "length"}:
            raise UserError(
                "the recipe has no data.tokenizer and no data.length. Give them or, to fine-tune a model, "
                "add --set init_from=REF"
            )
        return tree
    record = parent.run.record
    inherited = record.recipe.model_dump(
        include={"model": True, "objective": True, "data": {"length"}}, exclude={"objective": {"curriculum"}}
    )
    # The rate that suits a network depends on its size. An imported model has the paper's.
    inherited["train"] = {
        "lr": record.recipe.train.lr,
        "optimizer": record.recipe.train.optimizer.model_dump(),
    }
    # Otherwise a copy of the parent's recipe would train its bpe:N anew, on the new text.
    if not names_tokenizer(tree) or tree["data"]["tokenizer"] == record.tokenizer.name:
        tree = merge(tree, {"data": {"tokenizer": RUN_TOKENIZER_PREFIX + parent.run.name}})
    loaded = [load_plugin(plugin) for plugin in plugins_named(tree, "the recipe")]
    _unpin_what_is_named(inherited, tree, {ref.partition("@")[0] for ref in loaded})
    return merge(inherited, tree)


def _unpin_what_is_named(inherited: Tree, own: Any, plugins: set[str]) -> None:
    """Gives a component that the recipe names its code of today, from a notebook or one of these plug-ins."""
    ref = inherited.get("plugin") or ""
    is_named = isinstance(own, str) or (isinstance(own, dict) and "kind" in own)
    if is_named and (is_from_notebook(ref) or ref.partition("@")[0] in plugins):
        del inherited["plugin"]
    for key, section in inherited.items():
        if isinstance(section, dict) and isinstance(own, dict):
            _unpin_what_is_named(section, own.get(key), plugins)


def names_tokenizer(tree: Tree) -> bool:
    return isinstance(tree.get("data"), dict) and "tokenizer" in tree["data"]


def _stored_init_from(name: str, registry: Registry) -> str | None:
    """Returns the checkpoint that the run or the sweep of this name began from, if there is one."""
    if run := registry.find(name):
        return run.record.recipe.init_from
    trials = SweepFolder(registry.root, name).trials() if RUN_NAME.fullmatch(name) else []
    return trials[0].recipe.init_from if trials else None


def _parent(ref: str, name: str, registry: Registry) -> Entry:
    """Resolves init_from. If the run or sweep `name` has begun, it keeps the checkpoint that it began from.

    RUN and RUN@best move on as that run trains, and the same command must still resume its work.
    """
    entry = registry.resolve(ref)
    pinned = _stored_init_from(name, registry)
    if not pinned or pinned == entry.ref or ref not in (run_of(pinned), f"{run_of(pinned)}@best"):
        return entry
    log.warning(
        "%s began from %s, and keeps to that. To start from %s, choose another --name.",
        name,
        pinned,
        entry.ref,
    )
    return registry.resolve(pinned)
