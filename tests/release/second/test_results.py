"""The second release's commands, asked again on a root that it made. Never make answers.json again."""

import copy
import csv
from pathlib import Path

import pytest

import duo_scale
from tests.release import probes
from tests.release.comparing import differences, recorded
from tests.release.second.probes import answer

pytestmark = pytest.mark.usefixtures("study")

ANSWERS = recorded("second/answers.json")
# Other CPUs round differently.
TOLERANCE = 1e-3
# Of these only the keys must stay.
PROSE = ("line", "detail", "eos_rule", "warnings.*")
# The release did not count the pairs that were too long.
LEFT_OUT = ("tokens_left_out",)
RESULTS = ("bound", "samples", "quality", "metric", "item-scores")


def replay(commands, free=(), tolerance=1e-9):
    changes = [
        f"{command}: {difference}"
        for command, release in commands.items()
        for difference in differences(answer(command), release, (*PROSE, *free), tolerance)
    ]
    assert not changes, "\n".join(changes)


def stored(*kinds):
    return {path: path.read_bytes() for kind in kinds for path in probes.ROOT.glob(f"runs/*/{kind}/*")}


def forget_results():
    for path in stored(*RESULTS):
        path.unlink()


@pytest.mark.parametrize("has_caches", [True, False])
def test_it_is_listed_and_verified(has_caches):
    if not has_caches:
        for pattern in ("launches.json", "parents.json", "runs/*/journal/snapshot-*", "runs/*/hashes/*"):
            for cache in list(probes.ROOT.glob(pattern)):
                cache.unlink()
    # The release took a mixture's whole bound from too few of its rows. It is now weighed from its sources'.
    ((mixture,),) = ANSWERS["mixture"].values()
    weighed = 0.75 * mixture["sources"]["text.txt"]["nll"] + 0.25 * mixture["sources"]["pairs.jsonl"]["nll"]
    expected = copy.deepcopy(ANSWERS["inspect"])
    for command in ("status", "registry list"):
        (run,) = (each for each in expected[command][0]["runs"] if each["run"] == "mixture")
        run["validation_nll"] = weighed
    with probes.closed_slurm():
        replay(expected)


def test_its_results_are_found_and_not_computed_again():
    before = stored(*RESULTS)
    replay(ANSWERS["results"])
    assert stored(*RESULTS) == before


def test_its_models_give_those_results_anew():
    forget_results()
    replay(ANSWERS["results"], ("stderr",), TOLERANCE)


@pytest.mark.parametrize("command", ANSWERS["nucleus"])
def test_a_nucleus_gives_the_same_tokens_or_has_another_key(command):
    keys = stored("samples").keys()
    forget_results()
    today = answer(command)
    (key,) = stored("samples")
    free = () if key in keys else ("text", r"tokens\.\d+")
    assert differences(today, ANSWERS["nucleus"][command], free) == []


@pytest.mark.parametrize("is_stored", [True, False])
def test_its_models_of_pairs_keep_their_rows_and_their_layout(is_stored):
    if not is_stored:
        forget_results()
    # `score` reads the file of chats anew, of which the release missed parts.
    commands = {command: lines for command, lines in ANSWERS["pairs"].items() if "--data" not in command}
    replay(commands, (*LEFT_OUT, "stderr"), TOLERANCE)


def test_its_mixture_keeps_the_bound_of_each_source():
    ((command, (release,)),) = ANSWERS["mixture"].items()
    (today,) = answer(command)
    assert today.keys() >= release.keys()
    # The release took the whole bound from too few of the rows.
    assert differences(today["sources"], release["sources"], (), TOLERANCE) == []


def test_its_mixtures_whole_bound_is_weighed_wherever_it_is_read():
    (row,) = duo_scale.history("mixture", probes.ROOT).dropna(subset="validation_nll").to_dict("records")
    weighed = 0.75 * row["validation_nll/text.txt"] + 0.25 * row["validation_nll/pairs.jsonl"]
    assert row["validation_nll"] == pytest.approx(weighed)
    assert answer("registry show mixture@best")[0]["metrics"]["validation_nll"] == pytest.approx(weighed)
    (command,) = ANSWERS["mixture"]
    assert answer(command)[0]["nll"] == pytest.approx(weighed, rel=TOLERANCE)


def test_its_mixture_of_mostly_text_goes_on_from_a_prompt():
    (sample,) = answer("sample mixture@3 --steps 2 --prompt the")
    assert sample["form"] == "text" and "the" in sample["text"]


def test_its_runs_say_what_they_leave_out():
    command = next(command for command in ANSWERS["pairs"] if command.startswith("evaluate pairs@3"))
    assert answer(command)[0]["examples_left_out"] == 1
    (run,) = answer("status folder")[0]["runs"]
    assert "its held-out rows are the end of the text" in run["warnings"][0]


def test_its_lm_eval_task_gives_the_same_metrics():
    replay(ANSWERS["lm-eval"], ("task_version",))


def test_its_export_is_imported_whole_and_can_be_replaced():
    replay(ANSWERS["import"])
    (release,) = ANSWERS["import"]["import exported --name again"]
    assert answer("export teacher --out exported")[0]["weights_sha256"] == release["weights_sha256"]


def test_its_import_without_a_tokenizer_keeps_its_weights():
    (release,) = ANSWERS["import"]["import exported --name again"]
    assert answer("registry show no-tokenizer")[0]["weights_sha256"] == release["weights_sha256"]


def figures_in(lines):
    """Maps each result to its value, but for the mixture's whole bound."""
    cell = ("run", "kind", "metric", "text", "protocol", "sampler", "steps", "temperature", "top_p")
    rows = [row for row in csv.DictReader(lines) if (row["run"], row["text"]) != ("mixture", "held-out")]
    return {" | ".join(row[key] for key in cell): float(row["value"]) for row in rows}


def test_the_report_keeps_its_columns_and_results():
    (files,) = answer("report")
    today, release = Path(files["results"]).read_text("utf-8").splitlines(), ANSWERS["results_csv"]
    assert set(today[0].split(",")) >= set(release[0].split(","))
    assert differences(figures_in(today), figures_in(release), (), 1e-9) == []
    page = Path(files["report"]).read_text("utf-8")
    assert all(name in page for name in ("plugged", "no-tokenizer", "halving", "searched", "judged"))
