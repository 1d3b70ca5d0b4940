"""What the tests of Ray and SLURM have in common."""

import shutil
from pathlib import Path

from duo_scale.registry.launches import Launch
from duo_scale.registry.weights import weights_sha256
from tests.workbench import sentences, settings, wait_until

# A run that no test outlasts, so a fault can never come too late.
ENDLESS = settings(
    train__steps=10**6,
    train__batch=3,
    model__blocks=1,
    cadence="{log_every: 1, checkpoint_every: 10, validate_every: 1000000}",
)
AWKWARD = """it's "a" $(touch hacked) `touch hacked`; #1"""
WIKITEXT = Path(__file__).parents[4] / "shared/text/wikitext2-valid.txt"


def scaled_owt(bench, device="cpu"):
    """The arguments of a rehearsal on real text where there is some, under names that a shell would obey."""
    text = bench.folder / f"web.{AWKWARD}.txt"
    if WIKITEXT.exists():
        shutil.copy(WIKITEXT, text)
    else:
        text.write_text("\n".join(sentences(500)), "utf-8")
    bench.root = f"s3://duo/{AWKWARD}"
    quick = settings(
        train__steps=12, objective__curriculum__steps=6, distill__steps=2, resources__device=device
    )
    return "owt", "--scale", "tiny", "--data", text, "--root", bench.root, *quick


def assert_whole_graph(cluster, workers, further=()):
    """`further` names the students of the distillers beside DCD."""
    status = cluster.json("status")
    names = ["owt-web-tiny", "owt-web-tiny-ar", *(f"owt-web-tiny-dcd{number}" for number in range(1, 6))]
    states = [(run["run"], run["state"]) for run in status["runs"]]
    assert states == [(name, "finished") for name in (*names, *further)]
    assert not status["launches"]
    lineage = cluster.json("registry", "show", names[-1])["lineage"]
    assert [[launch["workers"] for launch in each["launches"]] for each in lineage] == [[workers]] * 6
    log = cluster.run("logs", names[-1]).out
    assert f"sample {names[-1]}@10 (8 steps): done" in log and log.strip().endswith("finished.")
    assert f"judge {names[-1]}@10 (8 steps): done" in log
    for name in further:
        student = cluster.json("registry", "show", name)
        assert [launch["workers"] for launch in student["launches"]] == [workers]
        assert f"judge {student['ref']} (8 steps): done" in log
    bucket = cluster.bench.folder / "duo-minio/duo" / AWKWARD
    assert (bucket / "report.html").exists()
    assert not list(cluster.bench.folder.rglob("hacked"))
    secrets = [cluster.environment.get(name) for name in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN")]
    for path in cluster.bench.folder.rglob("*"):
        if path.is_file():
            assert not any(secret and secret.encode() in path.read_bytes() for secret in secrets), path


def wait_for_start(bench, number, process=None):
    """Until the run has been started that many times, and has saved since. Returns its workers."""

    def has_saved():
        assert process is None or process.poll() is None, process.log.read_text()
        if (run := bench.registry.find("tiny")) is None or len(run.launches) < number:
            return False
        kinds = [entry.event.kind for entry in run.journal.entries.values()]
        return "checkpoint" in kinds[run.journal.newest_launch :]

    wait_until(has_saved)
    launches = bench.registry.get("tiny").launches
    assert len(launches) == number
    return launches[-1].workers


def latest_launch(bench):
    return next(Launch.newest_first(bench.registry.root))


def undisturbed(bench, *arguments):
    """The name of a twin of the run, trained in one go to the same step."""
    step = bench.registry.get("tiny").step
    bench.train(*ENDLESS, *arguments, "--name", "twin", "--until", step)
    return "twin"


def assert_as_if_undisturbed(bench):
    twin = undisturbed(bench, "--workers", 2)
    for which in ("model", "ema"):
        assert weights_sha256(bench.weights("tiny", which)) == weights_sha256(bench.weights(twin, which))
