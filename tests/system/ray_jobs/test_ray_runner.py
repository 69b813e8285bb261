"""The Ray runner's three kinds of work, on a real cluster: their warnings, and the loss of their node."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from prep.errors import JobError
from prep.recipe import Execution
from prep.runner import Resources, WorkersDiedError
from ray_jobs.runners import notices, start_runner
from tests.support import gate as gates
from tests.support.cluster import NODE, QUICK_HEALTH_CHECKS, running_cluster
from tests.support.processes import PATIENCE_SECONDS, wait_until
from tests.support.skipping import check_skipping

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
WORKER = {"num_cpus": 2, "num_gpus": 1, **NODE}


def in_a_pool(runner, document):
    return list(runner.pool(gates.pool_worker, [document], may_stop_early=False, is_thread_safe=True))


def in_a_map(runner, document):
    return list(runner.map(gates.visit, document, [0]))


def in_the_background(runner, document, device="gpu"):
    """With a GPU, the task runs on the worker node."""
    task = runner.start(gates.visit, document, Resources("mask", device, PATIENCE_SECONDS))
    wait_until(lambda: task.wait(0.1))
    return [task.result()]


KINDS = [in_a_pool, in_a_map, in_the_background]


@pytest.fixture
def nodes(monkeypatch):
    # After a failure, the test's threads would otherwise connect again, and wait for ever.
    monkeypatch.setattr("ray._private.auto_init_hook.enable_auto_connect", False)
    for name, value in QUICK_HEALTH_CHECKS.items():
        monkeypatch.setenv(name, value)
    with running_cluster(num_cpus=0) as cluster:
        monkeypatch.setenv("RAY_ADDRESS", cluster.nodes.address)
        yield cluster


@pytest.fixture
def shown(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray_jobs"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("ray_jobs"), "propagate", False)
    monkeypatch.setattr(notices, "QUIET_SECONDS", 0)
    return caplog


def test_a_warning_is_shown_while_its_worker_still_waits(cluster, shown, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.nodes.address)
    with ThreadPoolExecutor() as threads, start_runner(Execution(mode="ray")) as runner:
        for number, kind in enumerate([in_a_map, partial(in_the_background, device="cpu"), in_a_pool]):
            gate = gates.Gate(tmp_path / f"gate{number}")
            gate.make_loud()
            work = threads.submit(kind, runner, gate.document)
            try:
                wait_until(lambda number=number, work=work: len(shown.messages) > number or work.done())
            finally:
                gate.open()
            assert work.result() == [gate.document]
    assert shown.messages == [f"Waiting at gate{number}." for number in range(3)]


def test_a_pool_skips_items_with_the_same_workers(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.nodes.address)
    with start_runner(Execution(mode="ray", workers=2)) as runner:
        check_skipping(runner, tmp_path, workers=2)


def test_the_warnings_of_the_users_own_code_are_shown_too(cluster, shown, monkeypatch):
    def users_function(_, text):
        logging.getLogger("cleaning").info("Not a warning.")
        logging.getLogger("cleaning").warning("A bad format: %d", text)
        logging.getLogger("cleaning").warning("Logged: %s.", text)
        warnings.warn(f"Warned: {text}.", stacklevel=1)
        return text

    monkeypatch.setenv("RAY_ADDRESS", cluster.nodes.address)
    with start_runner(Execution(mode="ray")) as runner:
        assert list(runner.map(users_function, None, ["é"])) == ["é"]
    assert len(shown.messages) == 2
    assert "Logged: é." in shown.messages
    assert "UserWarning: Warned: é." in shown.text


@pytest.mark.exhaustive
def test_lost_nodes_are_never_blamed_on_the_work(nodes, shown, tmp_path):
    losses = 4  # As many as the tries that Ray gives a task.
    held = [gates.Gate(tmp_path / kind.__name__) for kind in KINDS]
    with ThreadPoolExecutor() as threads, start_runner(Execution(mode="ray")) as runner:
        work = [threads.submit(kind, runner, gate.document) for kind, gate in zip(KINDS, held, strict=True)]

        def wait_for_all(condition):
            wait_until(lambda: any(each.done() for each in work) or all(map(condition, held)))
            assert [each.result() for each in work if each.done()] == []

        for loss in range(losses):
            node = nodes.add_node(**WORKER)
            wait_for_all(lambda gate, loss=loss: len(gate.visitors()) > loss)
            nodes.nodes.remove_node(node, allow_graceful=False)
        for gate in held:
            gate.open()
        nodes.add_node(**WORKER)
        assert [each.result(PATIENCE_SECONDS) for each in work] == [[gate.document] for gate in held]
    assert shown.text.count("A worker was lost with its node") == losses


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS)
def test_work_that_kills_its_worker_still_fails_after_a_lost_node(nodes, shown, tmp_path, kind):
    gate = gates.Gate(tmp_path / "gate")
    gate.make_loud()
    with ThreadPoolExecutor() as threads, start_runner(Execution(mode="ray")) as runner:
        node = nodes.add_node(**WORKER)
        work = threads.submit(kind, runner, gate.document)
        wait_until(lambda: "Waiting at gate" in shown.text)
        gate.make_deadly()
        nodes.nodes.remove_node(node, allow_graceful=False)
        nodes.add_node(**WORKER)
        error = work.exception(PATIENCE_SECONDS)
    assert isinstance(error, WorkersDiedError if kind is in_a_pool else JobError)
    assert kind is in_a_pool or "lower execution.workers" in str(error)
    assert len(gate.visitors()) == {in_a_pool: 1 + 3, in_a_map: 4 + 4, in_the_background: 1 + 3}[kind]
