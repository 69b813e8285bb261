"""A service that tells where it runs, and whose requests can be held at a gate."""

import os
from dataclasses import dataclass

from prep.errors import UserError
from prep.runner import Resources, Service
from tests.support import gate
from tests.support.processes import PATIENCE_SECONDS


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


def pool(runner, items, device="auto", seconds=PATIENCE_SECONDS, **options):
    service = Service(load, Resources("model", device, seconds))
    return runner.pool(worker, items, may_stop_early=False, is_thread_safe=True, service=service, **options)
