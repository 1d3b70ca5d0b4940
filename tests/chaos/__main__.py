"""`make chaos`: seeded faults against real MinIO, Ray and SLURM. The weights must not change by a bit."""

import argparse
import itertools
import os
import random
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from duo_scale.cli.options import table
from tests.backends.clusters.cluster import SEARCH_PATH, under
from tests.chaos.episode import CHECKPOINT_EVERY, RECIPE, RUNS, Episode
from tests.chaos.faults import FAULTS, STALL_SECONDS, STORE_PATIENCE
from tests.workbench import Workbench

FAULTS_AN_EPISODE = 17


def deal(faults, chance):
    """Every kind once, in a random order, and then again."""
    while True:
        yield from chance.sample(faults, len(faults))


def wreak(folder, wanted, seed, faults):
    chance, blows = random.Random(seed), []
    deck, hand = deal(faults, random.Random(seed)), []
    with Workbench(folder) as bench:
        bench.json("reproduce", bench.recipe, "--on", "local", *RECIPE)
        expected = [bench.registry.get(name).finished.weights_sha256 for name in RUNS]
        episodes = itertools.count()
        while len(blows) < wanted:
            number = next(episodes)
            bench.root = os.environ["DUO_SCALE_ROOT"] = f"s3://duo/episode-{number}"
            hand += itertools.islice(deck, min(FAULTS_AN_EPISODE, wanted - len(blows)) - len(hand))
            # A backend's faults go together, as changing backend takes a start of its own.
            order = chance.sample(["local", "ray", "slurm"], 3)
            hand.sort(key=lambda fault: order.index(fault.backend))
            episode, dealt = Episode(bench, chance), []
            for blow in episode.run(hand):
                dealt.append(blow)
                where = f"{blow.fault.backend}, {blow.phase}"
                print(f"{blow.fault.name} ({where}): {blow.trouble or 'recovered'}", flush=True)
            is_exact = episode.finish() == expected and not bench.json("registry", "verify")["damage"]
            print(f"Episode {number}: weights {'bit-identical' if is_exact else 'DIFFER'}", flush=True)
            for blow in dealt:
                blow.trouble = blow.trouble or ("" if is_exact else "the weights differ")
            blows += dealt
            del hand[: len(dealt)]
    return blows


def summarize(blows):
    rows = []
    for fault in FAULTS:
        if own := [blow for blow in blows if blow.fault is fault]:
            survived, redone = sum(not blow.trouble for blow in own), [blow.steps_redone for blow in own]
            rows.append((fault.backend, fault.name, len(own), survived, sum(redone), max(redone)))
    print("\n" + table(("on", "fault", "injected", "survived", "steps redone", "most at once"), rows))
    phases = ", ".join(
        f"{count} in {phase}" for phase, count in Counter(blow.phase for blow in blows).items()
    )
    print(
        f"\nSurvived {sum(not blow.trouble for blow in blows)} of {len(blows)} faults ({phases}). "
        f"Steps redone: {sum(blow.steps_redone for blow in blows)}, "
        f"with a checkpoint every {CHECKPOINT_EVERY}."
    )


def main():
    parser = argparse.ArgumentParser(prog="make chaos ARGS=", description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="decides the faults and the steps they aim at")
    parser.add_argument("--on", choices=["local", "ray", "slurm"], help="only this backend's faults")
    parser.add_argument("--named", default="", help="only the faults with this word in their name")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside is None:
        folder = tempfile.mkdtemp(prefix="duo-chaos-")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("DUO_SCALE_")}
        environment |= {"PATH": SEARCH_PATH, "MINIO_DATA": f"{folder}/minio", "OMP_NUM_THREADS": "1"}
        environment["DUO_SCALE_CACHE"] = f"{folder}/cache"
        environment["DUO_SCALE_STORE_PATIENCE"] = str(STORE_PATIENCE)
        environment["DUO_SCALE_STALL_SECONDS"] = str(STALL_SECONDS)
        command = *under(["minio", "ray", "slurm"]), sys.executable, "-m", "tests.chaos", "--inside", folder
        os.execvpe(command[0], [*command, *sys.argv[1:]], environment)
    print(f"Logs are in {options.inside}, which stays if anything goes wrong.", flush=True)
    faults = [
        fault for fault in FAULTS if options.on in (None, fault.backend) and options.named in fault.name
    ]
    blows = wreak(options.inside, options.faults, options.seed, faults)
    summarize(blows)
    if any(blow.trouble for blow in blows):
        sys.exit(1)
    shutil.rmtree(options.inside, ignore_errors=True)


if __name__ == "__main__":
    main()
