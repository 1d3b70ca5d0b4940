"""Workers of the commands that run inside a test fork from one server, which has imported torch already.

Importing is most of a tiny run's time. Commands that run as processes of their own start workers as usual.
"""

import multiprocessing
import os
from multiprocessing.context import ForkServerContext, ForkServerProcess

multiprocessing.set_forkserver_preload(["torch._dynamo", "duo_scale.tasks.run", "duo_scale.tasks.train"])


class _Process(ForkServerProcess):
    def start(self):
        self.environment = dict(os.environ)
        super().start()

    def run(self):
        os.environ.clear()
        os.environ.update(self.environment)
        super().run()


class Forker(ForkServerContext):
    Process = _Process
