"""Reads shards with their trainers' own code. A script, so that those libraries stay in their own process.

Its input is a JSON list of a function's name and its arguments; it writes the results to the file named.
"""

import gc
import importlib.util
import json
import sys
from itertools import islice, pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np


def _nemo_module():
    # By path, since the package itself imports all that training needs.
    package = Path(importlib.util.find_spec("nemo_automodel").origin).parent
    spec = importlib.util.spec_from_file_location(
        "nanogpt", package / "components/datasets/llm/nanogpt_dataset.py"
    )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def llmc(path, dtype):
    return {"tokens": _nemo_module().load_bin_shard(path).tolist()}


def megatron(path, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(path.removesuffix(".bin"))
    starts = dataset.document_indices.tolist()
    documents = [np.concatenate(dataset[start:stop]).tolist() for start, stop in pairwise(starts)]
    return {
        "tokens": [token for at in range(len(dataset)) for token in dataset[at].tolist()],
        "documents": documents,
    }


def datatrove(path, dtype):
    from datatrove.utils.dataset import DatatroveFileDataset

    description, count, _ = Path(f"{path}.metadata").read_text().split("\n")
    (window,) = _windows(DatatroveFileDataset(path, int(count) - 1, int(description.split("|")[1]), True))
    documents = np.split(window["input_ids"].numpy(), np.flatnonzero(window["positions"].numpy() == 0)[1:])
    return {"tokens": window["input_ids"].tolist(), "documents": [each.tolist() for each in documents]}


def olmo(path, dtype):
    from olmo_core.data import NumpyFSLDataset
    from olmo_core.data.utils import iter_document_indices

    dtype = np.dtype(dtype).type
    dataset = NumpyFSLDataset(
        path, sequence_length=1, pad_token_id=0, eos_token_id=256, vocab_size=257, dtype=dtype
    )
    tokens = [window["input_ids"].item() for window in _windows(dataset)]
    bounds = list(iter_document_indices(path, use_array_if_local=False, dtype=dtype))
    scanned = list(iter_document_indices(path, eos_token_id=256, dtype=dtype))
    assert scanned == [(start, stop) for start, stop in bounds if tokens[stop - 1] == 256]
    return {"tokens": tokens, "documents": [tokens[start:stop] for start, stop in bounds]}


def litdata(path, dtype):
    """Read one chunk, through the listing of its folder."""
    (chunk,) = (
        each for each in _litdata_index(Path(path).parent)["chunks"] if each["filename"] == Path(path).name
    )
    blocks = _litdata_blocks(f"{Path(path).parent}", 1)
    number = blocks.subsampled_files.index(chunk["filename"])
    first = sum(stop for _, stop in blocks.region_of_interest[:number])
    assert blocks[first].dtype == dtype
    return {"tokens": [blocks[first + at].item() for at in range(chunk["dim"])]}


def _litdata_index(folder):
    return json.loads((Path(folder) / "index.json").read_text())


def _litdata_blocks(folder, block_size, **options):
    from litdata import StreamingDataset, TokensLoader

    return StreamingDataset(folder, item_loader=TokensLoader(block_size), **options)


def litdata_folder(folder):
    """Return the blocks of one shuffled epoch, through LitData's own loader as LitGPT opens it."""
    from litdata import StreamingDataLoader

    loader = StreamingDataLoader(_litdata_blocks(folder, 64, shuffle=True), batch_size=3)
    return sorted(block for batch in loader for block in batch.long().tolist())


def write_with_litdata(folder, dtype, tokens):
    from litdata import TokensLoader
    from litdata.streaming import Cache

    cache = Cache(folder, chunk_size=1, item_loader=TokensLoader())
    cache[0] = np.array(tokens, dtype)
    cache.done()
    cache.merge()
    return _litdata_index(folder), (Path(folder) / "chunk-0-0.bin").read_bytes().hex()


def _windows(dataset):
    return [dataset[at] for at in range(len(dataset))]


def llmc_folder(folder):
    """Return the first tokens of an endless stream. A pattern names the shards, as in llm.c."""
    rows = _nemo_module().NanogptDataset(f"{folder}/train_*.bin", seq_len=1)
    return [token for row in islice(rows, 5000) for token in (*row["input_ids"], *row["labels"])]


def megatron_folder(folder):
    """Return the tokens of one epoch over the train shards, which Megatron is given as a list of prefixes."""
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    prefixes = [str(path.with_suffix("")) for path in sorted(Path(folder).glob("train_*.idx"))]
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=1,
        blend_per_split=[(prefixes, None), None, None],
        tokenizer=SimpleNamespace(vocab_size=257, eod=256, unique_identifiers="bytes"),
        **dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False),
    )
    train, *_ = BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()
    return [row["tokens"].item() for row in _windows(train)]


def nanotron_folder(folder):
    """nanotron opens a subclass of this one, with these options. Windows of one token leave none out."""
    from datatrove.utils.dataset import DatatroveFolderDataset

    dataset = DatatroveFolderDataset(folder, seq_len=0, filename_pattern="*.ds", recursive=False)
    return [window["input_ids"].item() for window in _windows(dataset)]


def olmo_folder(folder, work_dir, tokenizer_changes, changes):
    """Return the documents that OLMo-core packs from a folder, with its own config for GPT-2."""
    from olmo_core.data import NumpyPackedFSLDatasetConfig, TokenizerConfig

    tokenizer = TokenizerConfig.gpt2().replace(**tokenizer_changes)
    options = {"sequence_length": 512, "generate_doc_lengths": True, "work_dir": work_dir, **changes}
    dataset = NumpyPackedFSLDatasetConfig.glob(
        f"{folder}/train_*.npy", tokenizer=tokenizer, **options
    ).build()
    dataset.prepare()
    documents = []
    for row in _windows(dataset):
        pieces = np.split(row["input_ids"][row["label_mask"]].numpy(), row["doc_lens"].cumsum(0).numpy())
        documents += [ids.tolist() for ids in pieces if len(ids)]
    return sorted(documents)


def olmo_conversations(folder, work_dir, tokenizer, changes):
    """Open a folder as OLMo-core's fine-tuning scripts do. Return its documents, as pairs of id and loss."""
    from olmo_core.data import NumpyPackedFSLDatasetConfig, TokenizerConfig

    dataset = NumpyPackedFSLDatasetConfig.glob(
        f"{folder}/token_ids_part_*.npy",
        label_mask_paths=[f"{folder}/labels_mask_*.npy"],
        tokenizer=TokenizerConfig(vocab_size=301, pad_token_id=300, **tokenizer),
        **{"sequence_length": 1024, "generate_doc_lengths": True, "work_dir": work_dir, **changes},
    ).build()
    dataset.prepare()
    documents = []
    for row in _windows(dataset):
        pairs = np.column_stack([row["input_ids"], row["label_mask"]])
        pieces = np.split(pairs[pairs[:, 0] != 300], row["doc_lens"].cumsum(0).numpy())
        documents += [each.tolist() for each in pieces if len(each)]
    return sorted(documents)


def trl_loss(folder, work_dir, changes, conversations=None, template=None):
    """Train one step on all rows: the folder's, or those that TRL itself makes of the conversations."""
    import datasets
    import torch
    import transformers
    import trl

    gc.freeze()
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/tokenizer")
    if conversations:
        rows, tokenizer.chat_template = datasets.Dataset.from_dict({"messages": conversations}), template
    else:
        rows = datasets.load_dataset(folder, cache_dir=work_dir)["train"]
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    options = {"max_steps": 1, "per_device_train_batch_size": 1000, "save_strategy": "no", **changes}
    trainer = trl.SFTTrainer(
        transformers.LlamaForCausalLM(config),
        trl.SFTConfig(work_dir, use_cpu=True, bf16=False, **options),
        train_dataset=rows,
        processing_class=tokenizer,
    )
    (batch,) = trainer.get_train_dataloader()
    labels = batch["labels"][batch["labels"] != -100].tolist()
    return {
        "rows": len(trainer.train_dataset),
        "labels": sorted(labels),
        "loss": trainer.train().training_loss,
    }


def trl_folder(folder, work_dir, changes):
    """Give a folder to `SFTTrainer`, with its default config but for `changes`, and train one step.

    Return the splits, the documents of its batches, and how far the loss of each batch is from that of
    the same documents taken one at a time: as the batch is, and with positions that never start again.
    """
    import datasets
    import torch
    import transformers
    import trl

    gc.freeze()  # The trainer often collects garbage, which is slow with all these libraries loaded.
    torch.manual_seed(0)
    splits = datasets.load_dataset(folder, cache_dir=work_dir)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=257, initializer_range=0.5, **sizes)
    model = transformers.LlamaForCausalLM(config)
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(work_dir, use_cpu=True, bf16=False, max_steps=1, save_strategy="no", **changes),
        train_dataset=splits["train"],
        processing_class=transformers.AutoTokenizer.from_pretrained(f"{folder}/tokenizer"),
    )
    found = {"splits": {name: len(rows) for name, rows in splits.items()}, "documents": []}
    errors = {"loss_error": [], "joined_loss_error": []}
    try:
        batches = list(trainer.get_train_dataloader())
        for batch in batches:
            documents = [torch.tensor([ids]) for ids in _documents_of_a_batch(batch)]
            found["documents"] += [ids[0].tolist() for ids in documents]
            with torch.no_grad():
                weighted = [(model(ids, labels=ids).loss, ids.numel() - 1) for ids in documents]
                alone = sum(loss * n for loss, n in weighted if n) / sum(n for _, n in weighted)
                ids = batch["input_ids"]
                joined = {**batch, "position_ids": torch.arange(ids.shape[1]).expand_as(ids)}
                for name, inputs in zip(errors, (dict(batch), joined), strict=True):
                    errors[name].append(abs(trainer.compute_loss(model, inputs) - alone).item())
        found |= {name: max(errors[name]) for name in errors}
        return found | {"steps": trainer.train().global_step}
    except (IndexError, RuntimeError) as error:
        return {"error": str(error)}


def _documents_of_a_batch(batch):
    """A row has an attention mask, or positions that start again at each document and at its padding."""
    for row, ids in enumerate(batch["input_ids"].numpy()):
        has_loss = batch["labels"][row].numpy() != -100
        if "position_ids" not in batch:
            yield ids[has_loss].tolist()
            continue
        starts = np.flatnonzero(batch["position_ids"][row].numpy() == 0)[1:]
        for document, losses in zip(np.split(ids, starts), np.split(has_loss, starts), strict=True):
            if losses.any():
                yield document.tolist()


def write_with_datatrove(folder, tokenizer, texts):
    from datatrove.data import Document
    from datatrove.pipeline.tokens.tokenizer import DocumentTokenizer

    step = DocumentTokenizer(folder, tokenizer, eos_token="<|endoftext|>", shuffle_documents=False)
    step.run(Document(text, str(number)) for number, text in enumerate(texts))


def write_with_megatron(prefix, dtype, documents):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.dtype(dtype).type)
    for document in documents:
        builder.add_document(torch.tensor(document), [len(document)])
    builder.finalize(f"{prefix}.idx")


def humanized(counts):
    import humanize

    return [humanize.metric(count, unit="T") for count in counts]


if __name__ == "__main__":
    results = [globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]
    Path(sys.argv[1]).write_text(json.dumps(results))
