import pytest

from duo_scale.errors import StoppedError
from duo_scale.training.state import TrainState


@pytest.fixture
def updates(monkeypatch):
    """Counts the steps taken, and stops the command at those in `kills`."""
    taken, update = [], TrainState.update

    def counting(self, *arguments):
        if len(taken) in counting.kills:
            counting.kills.remove(len(taken))
            raise StoppedError("killed")
        taken.append(self.step)
        return update(self, *arguments)

    counting.kills, counting.taken = set(), taken
    monkeypatch.setattr(TrainState, "update", counting)
    return counting
