"""What a pipeline asks of each of its transforms, beyond the protocol that the user's classes keep to."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from prep.parts.funnel import AFTER, BUDGET, DEDUP, PACK, READ, REPOSITORIES, TOKENIZE
from prep.recipe import TransformSettings
from prep.records import Records
from prep.runner import ONE_CPU, WorkerNeeds
from prep.transforms import Transform

if TYPE_CHECKING:
    from prep.transforms.classifier.scoring import Scorer

COLUMN_FILTER, TEXT_FILTER, SECOND_FILTER = "filter.columns", "filter.text", "filter.normalized"
TEMPLATE, NORMALIZE = "template", "normalize"
_OWN_STEPS = {
    *(READ, COLUMN_FILTER, TEMPLATE, TEXT_FILTER, NORMALIZE, SECOND_FILTER),
    *(TOKENIZE, AFTER, DEDUP, REPOSITORIES, BUDGET, PACK),
}


class PipelineStep(Transform):
    @property
    def step_name(self) -> str:
        """Its row in the funnel. One that only adds columns for a later step counts as part of tokenizing."""
        return TOKENIZE

    @property
    def needs(self) -> WorkerNeeds:
        return ONE_CPU

    def load_with(self, scorer: "Scorer | None") -> Callable[[Records], Records]:
        """The same as `load`, for all but a transform whose model runs in a service."""
        return self.load()


class ListedStep(PipelineStep):
    """An entry of `source.transforms`: a built-in kind, or the user's own code."""

    settings: TransformSettings
    """As the manifest stores them, with the hash of the code."""

    @property
    def step_name(self) -> str:
        name = self.settings.name
        return f"transforms.{name}" if name in _OWN_STEPS else name
