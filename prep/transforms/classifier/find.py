"""Finds a `transformers` model's files, and checks on the driver that it can score documents."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import orjson

from prep import storage
from prep.errors import UserError, did_you_mean
from prep.extras import missing_library
from prep.recipe import Device
from prep.transforms import fasttext_model
from prep.transforms.classifier.model import Activation, Precision, SequenceClassifier, folder_of
from prep.transforms.pinned_file import PinnedFile

CONFIG = "config.json"
WEIGHTS = (
    ("model*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
)
"""The first kind that a folder has is used."""
TOKENIZER = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
    "*.model",
)
UNBOUNDED_TOKENS = 1_000_000
"""Tokenizers with no real limit state a huge `model_max_length`."""
PROBE = "Photosynthesis turns light into sugar, in 2 steps."
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.1}
"""Far more than rounding does to a score on another machine, or in a batch of another shape."""

Listing = Mapping[str, storage.Entry]


def list_model(name: str) -> Listing | None:
    """Return the files of a folder or a Hub model. Return None if it is no `transformers` model."""
    from prep.storage.hub import HubPath  # The Hub's client is slow to import.

    uri, (repository, _, revision) = storage.absolute(name), name.removeprefix("hf://").partition("@")
    if storage.is_web(uri) or Path(uri).is_file() or name.endswith(fasttext_model.SUFFIXES):
        return None
    if not Path(uri).exists() and HubPath.is_repository(repository) and not Path(name).parent.is_dir():
        uri = HubPath("model", repository, revision or None).uri
    if storage.scheme_of(uri) == "hf":
        path = HubPath.parse(uri)
        uri = replace(path, revision=path.commit()).uri
    files = {posixpath.basename(entry.uri): entry for entry in storage.list_files(uri, recursive=False)}
    if CONFIG in files and _weights(files):
        return files
    if files and storage.scheme_of(uri) != "hf":
        raise UserError(
            f"{name} does not hold both {CONFIG} and model.safetensors. Name a folder that "
            "`save_pretrained` wrote, or a fastText model's file."
        )
    return None


def position_of(label: str | None, labels: Sequence[str], name: str) -> int:
    if label is None and len(labels) == 1:
        return 0
    if label not in labels:
        listed = ", ".join(labels[:20]) + (", ..." if labels[20:] else "")
        fault = "has several labels" if label is None else f"has no label {label}"
        raise UserError(
            f"{name} {fault}.{did_you_mean(label or '', labels)} Set `label` to one of: {listed}."
        )
    return labels.index(label)


def pin_model(
    name: str, listing: Listing, label: str | None, max_tokens: int | None, dtype: Precision, device: Device
) -> SequenceClassifier:
    if not find_spec("torch"):
        raise UserError(missing_library("torch", name))
    files = {each: PinnedFile.of(listing[each]) for each in (CONFIG, *_weights(listing))}
    module, tokenizer = _load(
        name, files | {each: PinnedFile.of(listing[each]) for each in _matching(listing, TOKENIZER)}, dtype
    )
    config, backend = module.config, tokenizer.backend_tokenizer
    max_tokens = _checked_length(name, module, tokenizer, max_tokens)
    backend.no_padding()
    backend.enable_truncation(max_tokens, direction=tokenizer.truncation_side)
    model = SequenceClassifier(
        name,
        files,
        backend.to_str(),
        max_tokens,
        takes_type_ids="token_type_ids" in tokenizer.model_input_names,
        can_pad=False,
        output=position_of(label, [str(config.id2label[at]) for at in range(config.num_labels)], name),
        activation=_activation(config),
        dtype=dtype,
        device=device,
    )
    return replace(model, can_pad=_can_pad(model, module, tokenizer))


def _matching(listing: Listing, patterns: Sequence[str]) -> list[str]:
    return sorted(name for name in listing if any(fnmatchcase(name, pattern) for pattern in patterns))


def _weights(listing: Listing) -> list[str]:
    return next(filter(None, (_matching(listing, patterns) for patterns in WEIGHTS)), [])


def _load(name: str, files: Mapping[str, PinnedFile], dtype: Precision) -> tuple[Any, Any]:
    from transformers import AutoTokenizer

    from prep.transforms.classifier.network import first_line, load_module, quietly

    try:
        _check_config(name, orjson.loads(files[CONFIG].path().read_bytes()))
        with folder_of(files) as folder, quietly():
            module, missing = load_module(folder, dtype)
            tokenizer: Any = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
    except UserError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise UserError(
            f"transformers cannot load {name}: {first_line(error)}. Check its files, or fetch them again."
        ) from None
    if missing:
        raise UserError(
            f"{name} has no weights for {', '.join(missing[:3])}, so its scores would be random. "
            "Name a model that was trained for sequence classification."
        )
    # Without its files, `transformers` makes a tokenizer that knows only the special tokens.
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise UserError(f"{name} has no tokenizer.json. Save its tokenizer there, with `save_pretrained`.")
    if len(tokenizer) > getattr(module.config, "vocab_size", len(tokenizer)):
        raise UserError(
            f"the tokenizer of {name} has more ids than the model. Save the one it was trained with."
        )
    return module, tokenizer


def _check_config(name: str, config: dict[str, Any]) -> None:
    # An implementation such as `owner/name` is a kernel that `transformers` would fetch from the Hub.
    kernels = [key for key, value in config.items() if "implementation" in key and "/" in str(value)]
    if kernels or any(key.startswith("AutoModel") for key in config.get("auto_map", ())):
        raise UserError(
            f"{name} needs code of its own, which shardmill does not run. Call it from a transform of yours."
        )
    kinds = config.get("architectures") or []
    if kinds and not any(kind.endswith("ForSequenceClassification") for kind in kinds):
        raise UserError(
            f"{name} is a {kinds[0]}, with no head that classifies a text, so its scores would be random. "
            "Name a model that was trained for sequence classification."
        )


def _checked_length(name: str, module: Any, tokenizer: Any, wanted: int | None) -> int:
    positions = getattr(module.config, "max_position_embeddings", -1)
    table = getattr(getattr(module.base_model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is not None:  # RoBERTa counts positions from there.
        positions -= padding + 1
    most = positions if positions > 0 else UNBOUNDED_TOKENS
    least = tokenizer.num_special_tokens_to_add() + 1
    length = wanted or min(most, int(tokenizer.model_max_length))
    if length >= UNBOUNDED_TOKENS and not wanted:
        raise UserError(f"{name} does not say how many tokens it takes. Set `max_tokens`.")
    if not least <= length <= most:
        raise UserError(f"{name} takes from {least} to {most:,} tokens. Set `max_tokens` within that.")
    return length


def _activation(config: Any) -> Activation:
    if config.problem_type == "multi_label_classification":
        return "sigmoid"
    return "none" if config.num_labels == 1 or config.problem_type == "regression" else "softmax"


def _can_pad(model: SequenceClassifier, module: Any, tokenizer: Any) -> bool:
    """Score a probe as `transformers` does, then alone as a job does, and then in a padded batch."""
    import torch

    from prep.transforms.classifier.network import BatchShape, quietly, run_batch

    tolerance, ours = TOLERANCE[model.dtype], model.load_tokenizer()(PROBE)
    length = ours.shape[1]

    def agrees(shape: BatchShape) -> bool:
        logits = run_batch(module, [ours], shape, model.takes_type_ids)
        return bool(torch.allclose(logits, expected, rtol=tolerance, atol=tolerance))

    with quietly(), torch.inference_mode():
        inputs = tokenizer(PROBE, truncation=True, max_length=model.max_tokens, return_tensors="pt")
        expected = module(**inputs).logits
        if not agrees(BatchShape(1, length, is_padded=False)):
            raise UserError(
                f"{model.name} gives no score, or needs more than its tokens to give one. "
                "Check its weights, or call it from a transform of yours."
            )
        width = min(4 * length, model.max_tokens)
        has_pad = getattr(module.config, "pad_token_id", None) is not None
        return has_pad and width > length and agrees(BatchShape(2, width, is_padded=True))
