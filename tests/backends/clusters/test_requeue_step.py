"""What a job's script decides when it cannot reach the root."""

from unittest import mock

import pytest

from duo_scale.backends.slurm import commands, requeue
from duo_scale.backends.slurm.this_job import OUT_OF_TIME
from duo_scale.errors import CredentialsError, StoreOutageError


@pytest.fixture
def is_requeued(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NAME", "tiny-trials")
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    monkeypatch.setattr(
        commands, "show", lambda *_: {"Reason": "None", "Restarts": "0", "JobState": "RUNNING"}
    )

    def decide(element, status, error):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(element))
        with (
            mock.patch.object(requeue, "open_store", side_effect=error),
            mock.patch.object(commands, "ask") as ask,
        ):
            requeue.Requeue("root", "launch", tmp_path, resubmission=None).run(status, retries=0)
        return ask.call_args_list == [mock.call("scontrol", "requeue", f"7_{element}")]

    return decide


def test_keys_that_are_slow_to_come_do_not_end_the_chain(is_requeued):
    assert is_requeued(0, OUT_OF_TIME, CredentialsError("no credentials were found"))


def test_a_trial_that_gives_up_in_an_outage_does_not_stop_the_others(is_requeued):
    outage = StoreOutageError("away")
    assert not is_requeued(0, 1, outage) and not is_requeued(0, OUT_OF_TIME, outage)
    assert is_requeued(1, OUT_OF_TIME, outage)
