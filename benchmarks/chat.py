"""Chat data beside TRL's call for template, ids and loss mask. Prints a Markdown table, in CPU time.

python -m benchmarks.chat [--families NAME ...] [--copies N] [--command-copies N] [--rounds N]

It needs `make test-tools`, and the corpus in SHARDMILL_TEST_DATA. TRL gets conversations that are already
parsed, and its own template with generation tags where it has one. A new shardmill worker reads the same
conversations from JSON Lines, and stores their ids and loss masks. Both have loaded the tokenizer before the
clock starts. The whole command is timed with its start, on a longer input.
"""

import argparse
import gc
import json
import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.commands import keep_to_this_machine, shardmill
from benchmarks.encode_step import new_worker, resolved
from tests.support import chat_templates as chat

INPUTS = {
    "plain": ("messages_oasst_en.jsonl", "messages_mtbench_5lang.jsonl"),
    "tools": ("tools_retail.jsonl", "tools_tau_airline.json"),
}
TAGGED = {
    **{family: family for family in ("smollm2", "qwen3", "gemma3")},
    "llama3": "llama3_2",
    "qwen2.5": "qwen2_5",
    "deepseek": "deepseekv3_v4",
    "gpt-oss": "gptoss",
}
"""TRL has no tagged copy of Mistral Nemo's template, so it gives a loss mask of zeros for that one."""


def settings(family, source):
    template = chat.template_file(family)
    return [
        *("recipe=chat", f"source.path={source}", f"tokenizer.name={chat.tokenizer_folder(family)}"),
        *([f"source.transforms.chat.template={template}"] if template else []),
        "execution.mode=inline",
    ]


def write(path, records, copies):
    lines = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    with path.open("w") as file:
        for _ in range(copies):
            file.write(lines)
    return path


def worker_seconds(family, source, output):
    """Return the seconds, and the number of conversations that were kept."""
    job = resolved(*settings(family, source), f"output.uri={output}")
    worker = new_worker(job)
    worker._transform  # noqa: B018  This compiles and probes the template, which a worker does only once.
    began = time.process_time()
    receipts = [receipt for block in job.sources[0].blocks for receipt in worker(block)]
    seconds = time.process_time() - began
    assert not any(receipt.reused for receipt in receipts)
    return seconds, sum(receipt.counts.documents for receipt in receipts)


def command_seconds(family, source, output):
    def used():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began = used()
    subprocess.run(shardmill(*settings(family, source))(output), check=True, capture_output=True)
    return used() - began


def trl_seconds(family, tokenizer, records):
    """This is the call that `SFTTrainer` makes for each example, with `assistant_only_loss=True`."""
    tagged = family in TAGGED and (chat.trl_templates() / f"{TAGGED[family]}_training.jinja").read_text()
    options = {"chat_template": tagged or None, "return_dict": True, "return_assistant_tokens_mask": True}
    tokenizer.apply_chat_template(records[0]["messages"], tools=records[0]["tools"], **options)
    began = time.process_time()
    for record in records:
        tokenizer.apply_chat_template(record["messages"], tools=record["tools"], **options)
    return time.process_time() - began


def compare(family, tokenizer, kind, options, folder):
    records = [record for name in INPUTS[kind] for record in chat.conversations(name)]
    records = chat.fit_for(family, records)
    source = write(folder / "some.jsonl", records, options.copies)
    count = len(records) * options.copies
    ours, theirs = [], []
    for round_ in range(options.rounds):
        seconds, kept = worker_seconds(family, source, folder / f"out{round_}")
        assert kept == count, f"only {kept} of {count} conversations were kept"
        ours.append(count / seconds)
        theirs.append(count / trl_seconds(family, tokenizer, records * options.copies))
    worker, trl = max(ours), max(theirs)
    row = f"| {family} | {kind} | {trl:,.0f} | {worker:,.0f} | {worker / trl:.1f} |"
    if options.command_copies:
        source = write(folder / "many.jsonl", records, options.command_copies)
        command = len(records) * options.command_copies / command_seconds(family, source, folder / "out")
        row += f" {command:,.0f} | {command / trl:.1f} |"
    print(row, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=chat.FAMILIES, default=list(chat.FAMILIES))
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--copies", type=int, default=3, help="of the conversations, for TRL and the worker")
    parser.add_argument("--command-copies", type=int, default=100, help="for the whole command; 0 skips it")
    parser.add_argument("--rounds", type=int, default=2, help="the fastest counts")
    options = parser.parse_args()
    keep_to_this_machine()
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "TRANSFORMERS_VERBOSITY": "error"}
    print("Conversations in a second of CPU time.\n")
    print("| Template | Dialogues | TRL | A worker | Times as fast | The command | Times as fast |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for family in options.families:
        tokenizer = chat.reference_tokenizer(family)
        gc.freeze()  # So that neither side pays for collections that search the libraries' objects.
        for kind in options.inputs:
            if kind == "plain" or family in chat.WITH_TOOLS:
                with tempfile.TemporaryDirectory() as folder:
                    compare(family, tokenizer, kind, options, Path(folder))


if __name__ == "__main__":
    main()
