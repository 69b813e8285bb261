"""The settings that decide where a job runs and how fast, and never its bytes."""

from dataclasses import dataclass
from typing import Annotated, Literal

from prep.recipe import Count


@dataclass(frozen=True)
class Execution:
    """Each field is annotated with its config key, since users find it in the group that it concerns."""

    mode: Annotated[Literal["ray", "inline"], "execution.mode"]
    workers: Annotated[Count | None, "execution.workers"]
    engine: Annotated[Literal["auto", "reference"], "tokenizer.engine"]
    output_uri: Annotated[str, "output.uri"]
    dated: Annotated[bool, "output.dated"]
    overwrite: Annotated[bool, "output.overwrite"]
    trainers: Annotated[tuple[str, ...], "output.trainer"]
    scratch_uri: Annotated[str | None, "scratch.uri"]
    keep_scratch: Annotated[bool, "scratch.keep"]
    mask_device: Annotated[Literal["auto", "cpu", "gpu"], "mask.device"]
    gpu_wait_seconds: Annotated[Count, "mask.gpu_wait_seconds"]
    push_dataset: Annotated[str | None, "push.dataset"]
    push_private: Annotated[bool, "push.private"]
