"""A process that has finished exits with its own status, whatever its other threads are doing."""

import os
import subprocess
import sys

# One of gloo's threads is held at the point where it frees a tensor, and keeps asking for the GIL there.
# Without the last line, this aborts with "terminate called without an active exception".
PROGRAM = """
import atexit, gc, sys, threading, time, torch
from duo_scale.backends.rendezvous import join_on_loopback
from duo_scale.runtime.processes import skip_finalization

class SlowToFree:
    def __del__(self):
        while threading.current_thread() is not threading.main_thread():
            is_held.set()
            time.sleep(0.001)

is_held = threading.Event()
join_on_loopback(torch.distributed.HashStore(), 0, 1, "cpu")
group = torch.distributed.group.WORLD  # A device mesh keeps it in the same way.
while not is_held.wait(0.01):
    tensor = torch.zeros(2**20)
    tensor.passenger = SlowToFree()
    torch.distributed.all_reduce(tensor, async_op=True)
    del tensor
torch.distributed.destroy_process_group()

left_open = open(sys.argv[1], "w")
left_open.write("buffered")
gc.freeze()
atexit.register(print, "exit handler")
threading.Thread(target=lambda: (threading.main_thread().join(), print("thread"))).start()
skip_finalization(3)
"""


def test_a_busy_gloo_thread_does_not_abort_the_exit_and_no_output_is_lost(tmp_path):
    command = sys.executable, "-c", PROGRAM, tmp_path / "log"
    environment = {**os.environ, "PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, capture_output=True, text=True, timeout=190, env=environment)
    assert (done.returncode, done.stdout) == (3, "thread\nexit handler\n"), done.stderr
    assert (tmp_path / "log").read_text() == "buffered"
