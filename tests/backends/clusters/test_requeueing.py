"""A chain of SLURM jobs that has to last: many time limits, and sites that make requeueing hard."""

import contextlib

import pytest

from duo_scale.registry.weights import weights_sha256
from tests.backends.clusters.cluster import Cluster, ranks_among
from tests.backends.clusters.scenes import ENDLESS, latest_launch, undisturbed, wait_for_start
from tests.workbench import settings, wait_until

pytestmark = pytest.mark.slow

# Long enough to be struck, and with a job that waits for the training.
CHAIN = *ENDLESS, *settings(train__steps=150, distill="null", evaluate__sample_steps="[]")


def running_job(cluster):
    return cluster.shell("squeue", "-h", "-p", "main", "-t", "running", "-o", "%i")


@contextlib.contextmanager
def holding_still(cluster):
    ranks = ranks_among(cluster.processes("submitit.core"))
    for rank in ranks:
        rank.suspend()
    yield
    for rank in ranks:
        rank.resume()


@pytest.mark.exhaustive
def test_five_time_limits_in_a_row_use_up_no_retry_and_change_no_bit(bench):
    bench.json("prepare", "--recipe", bench.recipe)
    with Cluster(bench, "slurm") as cluster:
        cluster.json(
            "train", bench.recipe, "--on", "slurm", *ENDLESS, *settings(site__slurm__retries=0), "--detach"
        )
        for start in range(1, 6):
            wait_for_start(bench, start)
            cluster.shell("scancel", "--signal=USR2", "1")
        wait_for_start(bench, 6)
        cluster.json("cancel")
        log = cluster.run("logs").out
    assert log.count("reached its time limit") == 5 and log.count("Job 1 stopped and saved") == 6
    assert weights_sha256(bench.weights("tiny")) == weights_sha256(bench.weights(undisturbed(bench)))


def test_a_job_that_never_gets_anywhere_is_given_up_even_as_its_id_changes(bench):
    bench.json("prepare", "--recipe", bench.recipe)
    # Each start is out of time at once. The first is counted 49 times, to spare the wait.
    setup = [
        "scontrol update job=$SLURM_JOB_ID Requeue=0",
        "srun() { return 75; }",
        'setbacks="$(echo jobs/*)/tiny-train_0_setbacks.txt"',
        '[ -e "$setbacks" ] || yes "limit 0+0" | head -n 49 >"$setbacks"',
    ]
    with Cluster(bench, "slurm") as cluster:
        site = settings(site__slurm={"folder": "jobs", "setup": setup})
        outcome = cluster.run("train", bench.recipe, "--on", "slurm", *site)
        wait_until(lambda: not cluster.shell("squeue", "-h"))
    assert outcome.code == 1 and "never gets to a checkpoint within its time limit" in outcome.err
    assert outcome.err.count("it goes on as job") == 1


@pytest.mark.parametrize("mode", ["CANCEL", pytest.param("REQUEUE", marks=pytest.mark.exhaustive)])
def test_the_chain_outlasts_a_refused_requeue_and_a_pre_emption_with_a_grace_time(bench, mode):
    bench.json("prepare", "--recipe", bench.recipe)
    with Cluster(bench, "slurm", WITH_GRACE=mode) as cluster:
        user = cluster.start("reproduce", bench.recipe, "--on", "slurm", *CHAIN)
        wait_for_start(bench, 1, user)
        with holding_still(cluster):
            # What a site's submit filter does.
            cluster.shell("scontrol", "update", "job=1", "Requeue=0")
            cluster.shell("scancel", "--signal=USR2", "1")
        wait_for_start(bench, 2, user)
        with holding_still(cluster):
            job = running_job(cluster)
            cluster.shell(
                "sbatch", "-p", "urgent", "-N", "2", "--exclusive", "-o", "/dev/null", "--wrap", "true"
            )
            wait_until(lambda: "PreemptTime=2" in cluster.shell("scontrol", "show", "job", job))
        outcome = bench.finish(user)
        wait_until(lambda: not cluster.shell("squeue", "-h"))
    assert outcome.code == 0 and "Held-out" in outcome.out, outcome.err
    assert outcome.err.count("it goes on as job") == 2 and "it was pre-empted" in outcome.err
    assert len(bench.registry.get("tiny").launches) == 3 and latest_launch(bench).ending().state == "finished"


@pytest.mark.exhaustive
def test_a_sweeps_report_waits_for_trials_that_were_submitted_anew(bench):
    first = '[ $SLURM_JOB_NAME = tiny-trials ] && mkdir "once-$SLURM_ARRAY_TASK_ID"'
    setup = [f"if {first}; then scontrol update job=$SLURM_JOB_ID Requeue=0; srun() {{ return 75; }}; fi"]
    sweep = settings(sweep="{space: {train.lr: [0.01, 0.02]}, seeds: [0]}", site__slurm={"setup": setup})
    with Cluster(bench, "slurm") as cluster:
        outcome = cluster.run("sweep", bench.recipe, "--on", "slurm", *sweep)
    assert outcome.code == 0 and outcome.err.count("it goes on as job") == 2, outcome.err
    assert [bool(run.finished) for run in bench.registry.runs()] == [True, True]


@pytest.mark.exhaustive
def test_keys_that_lapse_end_the_chain_with_their_cause_and_new_ones_go_on(bench):
    bench.root = "s3://duo/root"
    with Cluster(bench, "minio", "slurm") as cluster:
        command = "train", bench.recipe, "--on", "slurm"
        cluster.json("prepare", "--recipe", bench.recipe)
        # The job's keys are no longer accepted, while those of the user's terminal are.
        (bench.folder / "lapse").write_text("export AWS_SESSION_TOKEN=lapsed")
        outcome = cluster.run(*command, *settings(site__slurm__setup="[. ./lapse]"))
        assert outcome.code == 1 and "have expired or are not valid" in outcome.err.splitlines()[-1]
        assert "requeueing" not in next(bench.folder.glob("duo-slurm/*/1_0_log.out")).read_text()
        (launch,) = cluster.json("status")["launches"]
        assert launch["state"] == "failed" and "have expired" in launch["detail"]
        assert cluster.json(*command)["finished"]


@pytest.mark.parametrize("is_submitted_anew", [False, True])
def test_no_job_of_a_sweep_starts_after_its_data_could_not_be_prepared(bench, is_submitted_anew):
    setup = ['echo "$SLURM_JOB_NAME" >> started']
    if is_submitted_anew:
        out_of_time = "scontrol update job=$SLURM_JOB_ID Requeue=0; srun() { return 75; }"
        setup.append(f"if mkdir once; then {out_of_time}; else rm corpus.txt; fi")
    else:
        setup.append("rm corpus.txt")
    sweep = settings(sweep="{space: {train.steps: [8, 12]}, seeds: [0]}", site__slurm={"setup": setup})
    with Cluster(bench, "slurm") as cluster:
        outcome = cluster.run("sweep", bench.recipe, "--on", "slurm", *sweep)
        wait_until(lambda: not cluster.shell("squeue", "-h"))
    assert "tiny-shared" in latest_launch(bench).submission().jobs
    assert outcome.code and "corpus.txt" in outcome.err.splitlines()[-1], outcome.err
    assert (bench.folder / "started").read_text().split() == ["tiny-prepare"] * (1 + is_submitted_anew)


def test_a_sweep_keeps_its_order_after_its_first_job_was_submitted_anew(bench):
    # The jobs only note that they ran. Those of the shared steps fail, and are slow about it.
    script = """
        if mkdir once; then scontrol update job=$SLURM_JOB_ID Requeue=0; srun() { return 75; }; return; fi
        [ $SLURM_JOB_NAME = tiny-shared ] && sleep 3
        echo $SLURM_JOB_NAME >> ended
        [ $SLURM_JOB_NAME != tiny-shared ]
        exit
    """
    (bench.folder / "job.sh").write_text(script)
    sweep = settings(sweep="{space: {train.steps: [8, 12]}, seeds: [0]}", site__slurm__setup="[. ./job.sh]")
    with Cluster(bench, "slurm") as cluster:
        cluster.json("sweep", bench.recipe, "--on", "slurm", *sweep, "--detach")
        wait_until(lambda: not cluster.shell("squeue", "-h"))
    stages = ["prepare", "shared", "trials", "trials", "report"]
    assert (bench.folder / "ended").read_text().split() == [f"tiny-{stage}" for stage in stages]


def test_a_store_that_refuses_the_job_ends_the_chain_with_its_cause(bench):
    bench.root = "s3://duo/root"
    with Cluster(bench, "minio", "slurm") as cluster:
        # The job alone asks MinIO for TLS, which it does not speak.
        endpoint = cluster.environment["AWS_ENDPOINT_URL"].replace("http:", "https:")
        (bench.folder / "tls").write_text(f"export AWS_ENDPOINT_URL={endpoint}")
        outcome = cluster.run(
            "train", bench.recipe, "--on", "slurm", *settings(site__slurm__setup="[. ./tls]")
        )
    assert outcome.code == 1 and "does not speak this client's TLS" in outcome.err.splitlines()[-1]
    assert "requeueing" not in next(bench.folder.glob("duo-slurm/*/1_0_log.out")).read_text()
