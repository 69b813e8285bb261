"""cluster.yaml and deploy/, as far as they can be tried without a cloud."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest
import yaml
from packaging.requirements import Requirement

from ray_jobs.config.compose import compose
from tests.support import gate as gates
from tests.support.cluster import NODE
from tests.support.jobs import Output, job_arguments, prepare, prose, write_jsonl
from tests.support.material import ROOT, needs_torch
from tests.support.processes import descendants, path_with, start, wait_until
from tests.support.s3 import free_ports

EXAMPLES = ["cluster.yaml", "deploy/rayjob.yaml", "deploy/raycronjob.yaml", "deploy/crontab"]
FAKE_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider"


def cluster_config():
    return yaml.safe_load((ROOT / "cluster.yaml").read_text())


def arguments_in(name):
    after = (ROOT / name).read_text().partition("python -m ray_jobs.prepare")[2]
    return shlex.split(re.match(r"([\s\\#]+[\w.]+=\S+)+", after)[0].replace("\\\n#", ""))


def test_cluster_yaml_passes_rays_validation_and_keeps_none_of_its_unsafe_defaults():
    from ray.autoscaler._private.util import fillout_defaults, validate_config

    validate_config(filled := fillout_defaults(cluster_config()))
    assert not re.search(r"0\.0\.0\.0|ray-wheels|dev0", json.dumps(filled))
    for role in ("head", "worker"):
        assert "RAY_AUTH_MODE=token ray start" in filled[f"{role}_start_ray_commands"][-1]


PIP = """
import os, shutil, sys
assert sys.argv[1:] == "-m pip install --user uv".split()
os.makedirs(".local/bin")
shutil.copy("tools/uv-to-install", ".local/bin/uv")
"""
UV = """
import os, sys
if sys.argv[1] == "venv":
    os.mkdir(sys.argv[-1])
else:
    print(*sys.argv, file=open(sys.argv[sys.argv.index("--python") + 1] + "/installed", "a"))
"""


@pytest.mark.parametrize("node_type", cluster_config()["available_node_types"])
def test_the_commands_that_ray_gives_a_node_type_set_up_a_bare_machine(node_type, tmp_path):
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

    config = AutoscalingConfig(cluster_config(), skip_content_hash=True)
    is_head = node_type == config.get_head_node_type()
    commands = config.get_head_setup_commands() if is_head else config.get_worker_setup_commands(node_type)
    path = path_with(tmp_path / "tools", **{"python3": PIP, "uv-to-install": UV})
    for command in commands * 2:  # `ray up` runs them again.
        subprocess.run(
            ["bash", "-c", command], env={"HOME": tmp_path, "PATH": path}, cwd=tmp_path, check=True
        )
    installed = set((tmp_path / "venv/installed").read_text().split())
    assert {f"{tmp_path}/shardmill", "boto3"} <= installed
    assert (f"{tmp_path}/shardmill[torch]" in installed) == (node_type == "gpu")
    assert (tmp_path / ".bashrc").read_text() == 'export PATH="$HOME/venv/bin:$PATH"\n'


def test_no_node_gets_rays_default_image_or_role():
    for node_type in cluster_config()["available_node_types"].values():
        assert {"ImageId", "IamInstanceProfile"} <= node_type["node_config"].keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_each_examples_command_is_valid_and_builds_the_mask_on_a_gpu(name):
    (job,) = compose(arguments_in(name))
    assert (job.recipe.mask.enabled, job.execution.mask_device) == (True, "gpu")


def test_all_pin_one_ray_which_the_project_allows():
    text = "".join(path.read_text() for path in [ROOT / "cluster.yaml", *(ROOT / "deploy").iterdir()])
    (version,) = set(re.findall(r"(?:ray==|rayVersion: )([\d.]+)", text))
    needs = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    assert version in next(need for need in needs if need.name == "ray").specifier


def test_a_nightly_job_does_nothing_twice_and_encodes_only_new_files(tmp_path):
    nightly = [f"scratch.uri={tmp_path}/scratch", "scratch.keep=true", "source.block_bytes=100k"]
    for number in range(3):
        write_jsonl(tmp_path / f"in/{number}.jsonl", prose(50, number))
    prepare(tmp_path / "in", tmp_path / "out", *nightly)
    assert "already done" in prepare(tmp_path / "in", tmp_path / "out", *nightly).result.err
    write_jsonl(tmp_path / "in/1b.jsonl", prose(50, 9))
    days = {datetime.now(UTC).date()}
    prepare(tmp_path / "in", tmp_path / "dated", *nightly, "output.dated=true")
    (folder,) = (tmp_path / "dated").iterdir()
    assert folder.name in map(str, {*days, datetime.now(UTC).date()})
    assert (Output(folder).run["parts_encoded"], Output(folder).run["parts_reused"]) == (1, 3)
    replaced = prepare(tmp_path / "in", tmp_path / "out", *nightly, "output.overwrite=true")
    assert replaced.hashes() == Output(folder).hashes()


@pytest.fixture
def autoscaling_cluster(tmp_path):
    """cluster.yaml's node types under Ray's fake provider, with one CPU for each CPU worker."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
    from ray.autoscaler._private.util import fillout_defaults

    (port,) = free_ports(1)
    real = fillout_defaults(cluster_config())
    types = real["available_node_types"]
    for node_type in types.values():
        node_type["resources"] |= {"CPU": min(1, node_type["resources"]["CPU"]), **NODE}
    types["cpu"]["max_workers"] = 2
    provider = {
        "type": "external",
        "module": f"{FAKE_PROVIDER}.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{port}",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
    }
    config = real | {"provider": provider, "file_mounts": {}, "max_workers": 3}
    (tmp_path / "fake.yaml").write_text(yaml.safe_dump(config))
    flags = {
        "port": port,
        "num-cpus": 0,
        "object-store-memory": NODE["object_store_memory"],
        "include-dashboard": "false",
        "autoscaling-config": tmp_path / "fake.yaml",
    }
    ids = dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], FAKE_HEAD_NODE_ID)
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block"]
    with (tmp_path / "head.log").open("w") as log:
        head = subprocess.Popen(
            command + [f"--{name}={value}" for name, value in flags.items()],
            env=os.environ | ids | {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"},
            stdout=log,
            stderr=log,
        )
    try:
        wait_until(lambda: "Ray runtime started" in (tmp_path / "head.log").read_text(), head)
        yield {"RAY_ADDRESS": f"127.0.0.1:{port}"}
    finally:
        for process in [*descendants(head), head]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        head.wait()


@needs_torch
@pytest.mark.exhaustive
def test_the_pool_and_the_gpu_node_come_up_from_zero(autoscaling_cluster, tmp_path):
    gate = gates.Gate(tmp_path / "gate")
    source = write_jsonl(tmp_path / "a.jsonl", [text for each in prose(40) for text in (each, gate.document)])
    settings = ["source.block_bytes=1000", "mask.enabled=true", gates.SETTING]
    job = job_arguments(source, tmp_path / "out", *settings, "execution.mode=ray", "mask.device=gpu")
    process = start(*job, env=autoscaling_cluster)
    try:
        wait_until(lambda: len(gate.visitors()) == 2, process)
    finally:
        gate.open()
    said = process.communicate()[1]
    assert process.returncode == 0, said
    assert "has no CPU for workers yet" in said
    assert "so torch builds it on the CPU" in said
    assert Output(tmp_path / "out").hashes() == prepare(source, tmp_path / "inline", *settings).hashes()
