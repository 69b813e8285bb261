from tests.prep.loss_masks.conftest import chat, mixed, talks, texts  # noqa: F401
