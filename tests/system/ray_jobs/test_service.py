"""A service's own actors, on a real cluster with logical GPUs."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from prep.errors import JobError, UserError
from prep.recipe import Execution
from prep.runner import WorkerNeeds
from ray_jobs.runners import start_runner
from tests.support.cluster import NODE, QUICK_HEALTH_CHECKS, running_cluster
from tests.support.gate import Gate
from tests.support.material import ROOT
from tests.support.processes import start, wait_until
from tests.support.service import ask, pool

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
GPU_NODE = {"num_cpus": 0, "num_gpus": 1, **NODE}
DRIVER = "import ray, sys; from tests.support.service import ask; ray.init(); ask(sys.argv[1:])"


@pytest.fixture(scope="module")
def nodes():
    """The head has one CPU, which the pool's one worker takes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ray._private.auto_init_hook.enable_auto_connect", False)
        for name, value in QUICK_HEALTH_CHECKS.items():
            patch.setenv(name, value)
        with running_cluster(agents=False, num_cpus=1) as cluster:
            patch.setenv("RAY_ADDRESS", cluster.nodes.address)
            yield cluster


@pytest.fixture(scope="module")
def runner(nodes):
    with start_runner(Execution()) as started:
        yield started


def wait_until_freed(answers):
    wait_until(lambda: not any(psutil.pid_exists(answer.process) for answer in answers))


def test_on_one_cpu_it_answers_in_order_from_another_process_which_an_error_ends(runner):
    requests = [str(number) for number in range(100)]
    results = pool(runner, [requests, ["last"], ["wrong"]])
    (worker, answers), (_, last) = next(results), next(results)
    assert [answer.request for answer in answers + last] == [*requests, "last"]
    (device, process), *others = {(answer.device, answer.process) for answer in answers + last}
    assert (device, process == worker, others) == ("cpu", False, [])
    with pytest.raises(UserError, match="That request is wrong"):
        next(results)
    wait_until_freed(answers)


def test_it_waits_for_a_gpu_only_once_it_has_a_request_and_not_for_ever(runner):
    assert ask([], "gpu", 1) == []
    with pytest.raises(JobError, match=r"No GPU came free for model in 1 s.*model\.device=cpu"):
        ask(["a"], "gpu", 1)


def test_a_request_that_kills_every_actor_ends_the_job(runner, tmp_path):
    (gate := Gate(tmp_path / "gate")).make_deadly()
    with pytest.raises(JobError, match="each actor that took one batch was lost"):
        ask([gate.document])
    assert len(gate.visitors()) == 3


def test_its_actors_end_with_a_driver_that_is_killed(nodes, tmp_path):
    gate = Gate(tmp_path / "gate")
    driver = start(gate.document, command=[sys.executable, "-c", DRIVER], cwd=ROOT)
    (actor,) = wait_until(gate.visitors, driver)
    driver.kill()
    wait_until(lambda: not psutil.pid_exists(actor))


def test_it_outlives_its_actor_its_dispatcher_and_its_node_and_then_frees_the_gpu(runner, nodes, tmp_path):
    import ray

    def dispatcher():
        raylet = psutil.Process(nodes.nodes.head_node.all_processes["raylet"][0].process.pid)
        return next(each for each in raylet.children() if "Dispatcher" in " ".join(each.cmdline()))

    def next_visitor(known):
        return wait_until(lambda: set(gate.visitors()) - known or (running.done() and running.result())).pop()

    gate = Gate(tmp_path / "gate")
    with ThreadPoolExecutor() as threads:
        running = threads.submit(ask, ["a", gate.document, "b"], "gpu")
        try:
            node = nodes.add_node(**GPU_NODE)  # As an autoscaler would.
            os.kill(first := next_visitor(set()), signal.SIGKILL)
            second = next_visitor({first})
            dispatcher().kill()
            third = next_visitor({first, second})
            nodes.nodes.remove_node(node, allow_graceful=False)
            node = nodes.add_node(**GPU_NODE)
            fourth = next_visitor({first, second, third})
        finally:
            gate.open()
        answers = running.result()
    assert [(each.request, each.device, each.gpus) for each in answers] == [
        (request, "gpu", "0") for request in ("a", gate.document, "b")
    ]
    assert answers[1].process == fourth
    wait_until(lambda: ray.available_resources().get("GPU") == 1)
    nodes.nodes.remove_node(node)


def test_auto_uses_each_gpu_unless_the_workers_hold_them(runner, nodes, tmp_path):
    node, gate = nodes.add_node(num_cpus=1, num_gpus=2, **NODE), Gate(tmp_path / "gate")
    with ThreadPoolExecutor() as threads:
        running = threads.submit(ask, [gate.document] * 8)
        wait_until(lambda: len(gate.visitors()) == 2 or running.done())
        gate.open()
        assert {answer.gpus for answer in running.result()} == {"0", "1"}
    ((worker, answers),) = pool(runner, [["a"]], needs=WorkerNeeds(gpus=2))
    assert answers[0].process == worker
    nodes.nodes.remove_node(node)
