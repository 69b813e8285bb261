"""What happens when Ray changes one of the private names that shardmill uses."""

from pkgutil import resolve_name
from unittest.mock import Mock

import pytest
import ray

from prep.errors import JobError
from ray_jobs.runners import ray_internals as internals

KEEP_RAY_PRIVATE = [internals.LISTENS_ON_NETWORK, internals.START_API_SERVER, internals.START_PROCESS]
SAVE_TIME = [
    *(internals.KILL_PROCESSES, internals.CREATE_AUTOSCALER),
    *(internals.GCS_CLIENT, internals.THIS_WORKER),
    *(*internals.BACKPRESSURE, *internals.UNUSED_PROCESSES, *internals.UNUSED_ACTORS),
]


@pytest.fixture
def starts(monkeypatch):
    """The calls of `ray.init`, which here starts nothing."""
    calls = []
    monkeypatch.setattr(ray, "init", lambda **options: calls.append(options))
    return calls


@pytest.mark.parametrize("name", KEEP_RAY_PRIVATE + SAVE_TIME)
def test_the_installed_ray_has_each_name(name):
    assert resolve_name(name) is not None


@pytest.mark.parametrize("name", KEEP_RAY_PRIVATE)
def test_without_a_name_that_keeps_ray_to_this_machine_it_is_not_started(name, starts, monkeypatch):
    monkeypatch.delattr(name.replace(":", "."))
    with pytest.raises(
        JobError, match=f"cannot be kept to this machine: it has no {name}.*execution.mode=inline"
    ):
        internals.start_local(1)
    assert not starts


def test_a_ray_that_ignored_the_loopback_switch_is_not_started(starts, monkeypatch):
    monkeypatch.setattr(internals.LISTENS_ON_NETWORK.replace(":", "."), True)
    with pytest.raises(JobError, match="it would listen on the network"):
        internals.start_local(1)
    assert not starts


def test_a_ray_that_fails_to_start_gives_a_remedy(monkeypatch):
    monkeypatch.setattr(ray, "init", Mock(side_effect=Exception("The node timed out during startup.")))
    with pytest.raises(JobError, match=r"Ray did not start: The node timed out.*execution.mode=inline"):
        internals.start_local(1)


def test_a_ray_that_starts_its_processes_in_another_way_stops_the_job(starts):
    before = [resolve_name(name) for name in KEEP_RAY_PRIVATE + SAVE_TIME]
    with pytest.raises(JobError, match="it no longer calls"):
        internals.start_local(1)
    assert len(starts) == 1
    assert [resolve_name(name) for name in KEEP_RAY_PRIVATE + SAVE_TIME] == before
