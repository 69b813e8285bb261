"""The least that any job on Ray Data costs: start Ray and a pool of two actors that do nothing."""

from typing import Any

import ray
import ray.data


class Idle:
    def __call__(self, batch: Any) -> Any:
        return batch


if __name__ == "__main__":
    ray.init(num_cpus=2, include_dashboard=False, logging_level="error")
    dataset = ray.data.from_items([0, 1], override_num_blocks=2)
    dataset.map_batches(Idle, compute=ray.data.ActorPoolStrategy(size=2), batch_size=None).take_all()
