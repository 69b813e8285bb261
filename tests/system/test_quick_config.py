"""The tests' shortcut past Hydra gives what Hydra gives."""

import json

from ray_jobs.config.overrides import for_hydra
from tests.first_release.jobs import JOBS, arguments
from tests.support.quick_config import quick_config, with_hydra


def test_the_shortcut_agrees_with_hydra_on_every_recorded_job():
    commands = [for_hydra(arguments(job, "out/a b=1")[1:]) for job in JOBS]
    configs = [(command, config) for command in commands if (config := quick_config(command))]
    assert len(configs) == len(JOBS) - 1
    for command, config in configs:
        assert [config] == with_hydra(command)


def test_it_agrees_on_transforms_and_their_order():
    for overrides in (
        ["source.transforms.z.kind=a:b", "source.transforms.z.words=[x,y]", "source.transforms.a=m:f"],
        ["source.transforms=[pii,m:f]", "source.transforms.pii=null", "mixture.b.transforms=[fim]"],
        ["recipe=crawl", "source.transforms.url.domains=a.org", "source.transforms.extract.engine=none"],
        ["recipe=chat", "source.transforms=[pii,chat]", "source.transforms.chat.variables.mood=calm"],
    ):
        command = for_hydra(overrides)
        assert json.dumps([quick_config(command)]) == json.dumps(with_hydra(command))
