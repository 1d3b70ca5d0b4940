"""What is asked of the second release and of today's code, besides the probes of the first."""

import inspect
import json
import shutil
from pathlib import Path

import duo_scale
from duo_scale import ext
from tests.release import probes
from tests.release.probes import ROOT

HERE = Path(__file__).parent


def _train(name, data, *changes):
    settings = " ".join(f"--set '{change}'" for change in (f"data.train={data}", *changes))
    return f"train base.yaml --on local --name {name} {settings}"


# Each run is paused, and this command both began it and takes it to its end.
PAUSED = {
    "fast": "train fast.yaml --on local",
    # A tenth of these pairs are too long.
    "pairs": _train("pairs", "pairs.jsonl", "data.length=16"),
    # The release learnt a chat's last answer in a layout of its own, and ignored `system` and `weight`.
    "chats": _train("chats", "chats.jsonl", "data.length=32"),
    "templated": _train("templated", "chats.jsonl", "data.length=32", "data.tokenizer=./chat-tokenizer"),
    # It took half of these records for blank.
    "two-kinds": _train("two-kinds", "two-kinds.jsonl", "data.length=16"),
    "mixture": "train mixture.yaml --on local",
    # It held out from the last files alone.
    "folder": _train("folder", "folder"),
    "sources": _train("sources", "[text.txt, other.txt]"),
    # It doubled the end-of-text marker that these lines have.
    "marked": _train("marked", "marked.txt"),
    # It read this table as plain text.
    "table": _train("table", "table.txt"),
    "flat-ids": _train("flat-ids", "ids.bin"),
    # It ignored `attention_mask` and `labels`.
    "masked-ids": _train("masked-ids", "{url: ids.jsonl, column: input_ids}"),
    "tuned": "train tuned.yaml --on local",
    "plugged": "train plugged.yaml --on local",
    "teacher-dcd2": "distill base.yaml --on local --teacher teacher",
}
SWEEPS = {name: f"sweep {name}.yaml --on local" for name in ("halving", "searched", "sharing", "judged")}


def answer(command):
    """Returns the lines of JSON that a command prints. `score` prints them without being asked."""
    if not command.startswith("score "):
        return probes.answer(command)
    status, out, err = probes.run(command)
    assert status == 0, f"{command}\n{out}\n{err}"
    return [json.loads(line) for line in out.splitlines()]


def lay_out_study():
    """Fills the working directory with the user's files and the root, as the release left them."""
    shutil.copytree(HERE / "study", ".", dirs_exist_ok=True)
    probes.unpack(HERE / "study.tar.xz")


def go_on(run):
    """Takes a paused run to its end, and returns where it ended, the rows it is of and what it logged."""
    (ending,) = answer(PAUSED[run])
    (entry,) = answer(f"registry show {run}")
    history = duo_scale.history(run, ROOT).filter(regex="^(loss|grad_norm|lr|validation_nll.*)$")
    return {
        "ending": {key: ending[key] for key in ("ref", "step", "finished")},
        "rows": {key: entry[key]["fingerprint"] for key in ("train_data", "validation_data")},
        "history": {
            figure: {str(int(step)): value for step, value in history[figure].dropna().items()}
            for figure in history
        },
    }


def public_names():
    """Maps each public name, and each public member that duo-scale gives a class, to its parameters."""
    found = {}
    for module in (duo_scale, ext):
        for name in module.__all__:
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _parameters(value)
            for member in _members(value):
                found[f"{module.__name__}.{name}.{member}"] = _parameters(getattr(value, member, None))
    return found


def _members(value):
    bases = value.__mro__ if inspect.isclass(value) else ()
    ours = [base for base in bases if base.__module__.startswith("duo_scale")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if not name.startswith("_"))


def _parameters(value):
    # Model's constructor is private, and an exception has no signature.
    is_constructed = inspect.isclass(value) and value not in (duo_scale.Model, duo_scale.DuoScaleError)
    if not (is_constructed or inspect.isfunction(value) or inspect.ismethod(value)):
        return {}
    return {
        each.name: {
            "position": None if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else position,
            "default": _default(each),
        }
        for position, each in enumerate(inspect.signature(value).parameters.values())
    }


def _default(parameter):
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return "optional"
    if parameter.default is parameter.empty:
        return "required"
    # The text of any other object may hold its address, or fields that it gains later.
    is_plain = isinstance(parameter.default, str | int | float | tuple | None)
    return repr(parameter.default) if is_plain else "optional"
