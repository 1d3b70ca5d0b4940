"""Workers on two hosts that share only a cable: two network namespaces, joined by veth."""

import subprocess
import sys

import pytest

from tests.backends.clusters.cluster import confinement

WORKER = """
import pathlib, sys, time, torch
from duo_scale.backends.rendezvous import join_across_nodes

def share(address, file=pathlib.Path("port")):
    if address:
        file.write_text(address)
    while not (file.exists() and file.read_text()):
        time.sleep(0.1)
    return file.read_text()

rank = int(sys.argv[1])
join_across_nodes(lambda: "10.0.0.1", share, rank, 2, "cpu")
value = torch.tensor(rank + 1)
torch.distributed.all_reduce(value)
pathlib.Path(f"sum{rank}").write_text(str(int(value)))
"""

# Each host's own name resolves to nothing that the other could reach, as on Debian.
HOSTS = """
unshare --net sh -c 'touch up; until ip link set far up 2>/dev/null; do sleep 0.1; done
  ip link set lo up; ip address add 10.0.0.2/24 dev far; exec "$0" -c "$1" 1' "$0" "$1" &
until [ -e up ]; do sleep 0.1; done
ip link add near type veth peer name far netns $! || { kill $!; exit 1; }
ip address add 10.0.0.1/24 dev near; ip link set near up
"$0" -c "$1" 0
wait
"""


@pytest.mark.slow
def test_workers_meet_across_a_network(tmp_path, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    command = *confinement(), "sh", "-c", HOSTS, sys.executable, WORKER
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert [file.read_text() for file in tmp_path.glob("sum?")] == ["3", "3"], done.stderr
