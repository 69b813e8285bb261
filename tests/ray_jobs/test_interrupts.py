import signal
import time

import numba
import pytest
from llvmlite.binding import ExecutionEngine

from ray_jobs import commands
from tests.support.jobs import shardmill


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_that_arrives_while_llvm_calls_back_stops_the_command(monkeypatch, number):
    find_module, pending = ExecutionEngine._find_module_ptr, [number]

    def in_the_callback(*arguments):
        if pending:
            signal.raise_signal(pending.pop())
        return find_module(*arguments)

    def compile_and_go_on():
        numba.njit(lambda: 1)()
        time.sleep(20)

    monkeypatch.setattr(ExecutionEngine, "_find_module_ptr", in_the_callback)
    monkeypatch.setattr(commands, "version", compile_and_go_on)
    result = shardmill("--version")
    assert (result.code, pending) == (130, [])
    assert result.err.startswith("Interrupted.")
