import os
import signal
from importlib import import_module
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from tests.support.isolation import isolate
from tests.support.material import CACHE, material, seed_tiktoken_cache
from tests.support.processes import end_started

isolate(CACHE / "home")
# A shell starts background jobs with Ctrl+C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpus():
    return material("corpus")


@pytest.fixture(scope="session")
def tiktoken_gpt2():
    """The name of an encoding that tiktoken can load without a download of its own."""
    seed_tiktoken_cache()
    return "tiktoken:gpt2"


@pytest.fixture(autouse=True)
def _no_process_left():
    yield
    end_started()


def pytest_itemcollected(item):
    if item.nodeid.startswith("tests/system/"):
        item.add_marker("slow")


def pytest_collection_modifyitems(config, items):
    # The files with the longest tests go first, so that the parallel processes end together.
    items.sort(key=lambda item: not any(folder in item.nodeid for folder in ("/ray_jobs/", "/shape/")))
    # Without a card, deselect the tests that need one: a skip would fail CI.
    marked = [item for item in items if item.get_closest_marker("cuda")]
    if marked and not (find_spec("torch") and import_module("torch").cuda.is_available()):
        config.hook.pytest_deselected(items=marked)
        items[:] = [item for item in items if item not in marked]


def pytest_sessionfinish(session):
    """With SHARDMILL_NO_SKIPS set, as it is in CI, a skipped test fails the run."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("SHARDMILL_NO_SKIPS") and reporter.stats.get("skipped"):
        reporter.write_line("\nSHARDMILL_NO_SKIPS is set, and tests were skipped.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture(scope="session")
def cluster():
    """A Ray that the tests share."""
    from tests.support.cluster import running_cluster

    with running_cluster() as started:
        yield started


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    from tests.support.s3 import running_s3

    with running_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """The S3 server, with this process and its children pointed at it."""
    from prep.storage.clouds import connect

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_server.endpoint)
    connect.cache_clear()
    yield s3_server
    connect.cache_clear()


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time, and pytest-xdist stops if its processes name a test differently."""
    return argname if isinstance(val, bytes) else None
