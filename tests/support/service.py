"""A service that tells where it runs, and whose requests can be held at a gate.

Every actor imports this module, so it imports little itself.
"""

import os
from dataclasses import dataclass

from prep.errors import UserError
from prep.runner import Resources, Service
from tests.support import gate


@dataclass(frozen=True)
class Answer:
    request: str
    device: str
    process: int
    gpus: str | None


def load(device):
    def answer(request):
        if request == "wrong":
            raise UserError("That request is wrong.")
        return Answer(gate.pass_through(request), device, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"))

    return answer


def worker(client):
    """An item is a list of requests."""
    return lambda requests: [(os.getpid(), client(requests))]


def service(device="auto", gpu_wait_seconds=600):
    return Service(load, Resources("model", device, gpu_wait_seconds))


def pool(runner, items, **options):
    return runner.pool(worker, items, may_stop_early=False, is_thread_safe=True, service=service(), **options)


def ask(requests, *settings):
    """Be the service's only client. That spares a test the start of Ray Data and of a worker."""
    from ray_jobs.runners.service import serving

    with serving(service(*settings), most_actors=None, can_grow=True) as client:
        return client(requests)
