"""The `shardmill` command: its arguments, its help, and its exit codes."""

import argparse
import gc
import io
import json
import logging
import os
import sys
import threading
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from prep.errors import JobError, KernelFaultError, UserError
from prep.version import VERSION
from ray_jobs import commands
from ray_jobs.interrupts import handle_interrupts
from ray_jobs.terminal.text import NoticeHandler, tell

EXAMPLES = """\
examples:
  shardmill prepare recipe=demo
  shardmill prepare source.path=corpus/ output.uri=out/corpus
  shardmill prepare recipe=speedrun budget.train_tokens=900M
  shardmill prepare source.path='data/*.jsonl.zst' tokenizer.name=HuggingFaceTB/SmolLM2-135M
  shardmill plan recipe=fineweb_edu budget.tokens=1B
  shardmill compare gpt2 HuggingFaceTB/SmolLM2-135M source.path=corpus/
  shardmill verify out/demo
  shardmill inspect out/demo --split train --at 1_000_000
  shardmill inspect out/demo --id doc-17
"""
HYDRA_FLAGS = """\
Hydra's flags:
  --cfg job          print every key with its value, and stop
  --config-dir DIR   also look for recipes in DIR/recipe/
  --multirun         run a job for each value of key=a,b
"""
INTERRUPTED = 130
SECONDS_TO_EXIT = 3
JOB_COMMANDS = {
    "prepare": (commands.prepare, "run a job; after a stop, the same command goes on from there"),
    "plan": (commands.plan, "check a job and estimate its output; write nothing"),
}


def run(*command: str) -> NoReturn:
    """The process's entry point. Most of its objects live to the end, so collecting them is wasted time."""
    gc.set_threshold(100_000)
    if "--json" in sys.argv and sys.stdout and sys.stderr:
        # Child processes and compiled libraries write straight to the descriptor, past `sys.stdout`.
        sys.stdout = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
    code = main([*command, *sys.argv[1:]])
    gc.freeze()
    if code == INTERRUPTED:  # Python would wait for every thread, also one that is retrying a dead store.
        deadline = threading.Timer(SECONDS_TO_EXIT, os._exit, [code])
        deadline.daemon = True
        deadline.start()
    sys.exit(code)


def main(arguments: list[str]) -> int:
    """Exit 0: finished and whole; 2: the config or the input is wrong; 130: interrupted; 1: anything else."""
    _show_notices()
    if isinstance(sys.stdout, io.TextIOWrapper):  # Documents and file names hold any character.
        sys.stdout.reconfigure(errors="backslashreplace")
    handle_interrupts()
    if "--json" not in arguments or {"-h", "--help"} & set(arguments):
        return _outcome(arguments)[0]
    with redirect_stdout(sys.stderr):  # The text for people, and whatever the user's code prints.
        try:
            code, result = _outcome([each for each in arguments if each != "--json"])
        except SystemExit:  # From argparse, which has said why.
            code, result = 2, {"error": "The arguments are not valid. Standard error says why."}
        except Exception as error:  # A fault of ours. The caller still gets its object.
            traceback.print_exc()
            code, result = 1, {"error": f"{type(error).__name__}: {error}"}
    print(json.dumps(result), flush=True)
    return code


def _outcome(arguments: list[str]) -> tuple[int, commands.Result]:
    try:
        result = _dispatch(arguments)
        return 1 if result.get("faults") else 0, result
    except UserError as error:
        tell(f"Error: {error}")
        return 2, {"error": str(error)}
    except (JobError, OSError) as error:
        if isinstance(error, BrokenPipeError) and arguments[:1] == ["inspect"]:  # As under `| head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        elif arguments[:1] == ["compare"] or isinstance(error, KernelFaultError):
            tell(f"Error: {error}")
        else:
            tell(
                f"Error: {error}\nFinished work is kept: once the cause is gone, run the same command again."
            )
        return 1, {"error": str(error)}
    except KeyboardInterrupt:
        tell("Interrupted. Finished work is kept: run the same command to go on.")
        return INTERRUPTED, {"error": "Interrupted."}


def _dispatch(arguments: list[str]) -> commands.Result:
    if arguments == ["--version"]:
        return commands.version()
    if arguments and arguments[0] in JOB_COMMANDS and not {"-h", "--help"} & set(arguments):
        return JOB_COMMANDS[arguments[0]][0](arguments[1:])  # The rest is Hydra's to parse.
    if arguments[:1] == ["compare"]:
        parsed, others = _parser().parse_known_args(arguments)
        return commands.compare(others, parsed.sample_bytes)
    parsed = _parser().parse_args(arguments or ["--help"])
    if parsed.json:
        raise UserError("Write --json in full.")
    if parsed.command == "verify":
        return commands.verify(parsed.uri, parsed.samples, parsed.ray, parsed.run_function)
    if parsed.command == "inspect":
        return _inspect(parsed)
    return commands.recipes(parsed.config_dir)


def _inspect(parsed: argparse.Namespace) -> commands.Result:
    if parsed.step is not None:
        return commands.inspect_step(parsed)
    for flag in _step_flags():
        if getattr(parsed, flag.removeprefix("--").replace("-", "_")) is not None:
            raise UserError(f"{flag} describes a training run. Add --step N, or leave it out.")
    if parsed.split and parsed.at is None:
        raise UserError("--split says where --at counts. Add --at TOKEN, or leave both out for the summary.")
    if parsed.id is not None:
        return commands.inspect_id(parsed.uri, parsed.id)
    return commands.inspect(parsed.uri, parsed.split or "train", parsed.at, parsed.context)


def _parser() -> argparse.ArgumentParser:
    verbatim = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "shardmill",
        description="Turn text corpora into token shards.",
        epilog=EXAMPLES,
        formatter_class=verbatim,
    )
    parser.add_argument("--version", action="version", version=f"shardmill {VERSION}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, purpose) in JOB_COMMANDS.items():
        epilog = f"{HYDRA_FLAGS}\n{EXAMPLES}"
        job = subparsers.add_parser(
            name, help=purpose, description=purpose, epilog=epilog, formatter_class=verbatim
        )
        job.add_argument(
            "overrides", nargs="*", metavar="key=value", help="recipe=NAME, and any key to change"
        )
    purpose = "print bytes per token for several tokenizers, by source, from a sample"
    compare = subparsers.add_parser(
        "compare",
        help=purpose,
        usage="%(prog)s TOKENIZER ... [key=value ...] [--sample-bytes N] [--config-dir DIR] [--json]",
        description=f"{purpose}. A TOKENIZER is whatever tokenizer.name takes; the keys are prepare's.",
        allow_abbrev=False,
    )
    compare.add_argument(
        "--sample-bytes", type=_count, default="1M", metavar="N", help="the text to take of each source (1M)"
    )
    recipes = subparsers.add_parser("recipes", help="list the recipes")
    recipes.add_argument(
        "--config-dir", type=Path, action="append", default=[], metavar="DIR", help="and DIR/recipe/"
    )
    verify = subparsers.add_parser("verify", help="check a finished output; exit 1 names each bad file")
    verify.add_argument("uri", metavar="URI", help="the output's folder")
    verify.add_argument(
        "--samples", type=_count, default=32, metavar="N", help="documents to compare with the source (32)"
    )
    verify.add_argument("--ray", action="store_true", help="check the shards on Ray, a task for each")
    verify.add_argument(
        "--run-function", action="store_true", help="import and run the user's code that it names"
    )
    inspect = subparsers.add_parser(
        "inspect", help="print an output's summary, or trace a token, a document or a training step"
    )
    inspect.add_argument("uri", metavar="URI", help="the output's folder")
    inspect.add_argument("--split", choices=("train", "val"), help="the token's split (train)")
    traced = inspect.add_mutually_exclusive_group()
    traced.add_argument("--at", type=_count, metavar="TOKEN", help="its position in the split, from 0")
    traced.add_argument("--id", help="say where the document with this id went, or why it did not")
    traced.add_argument("--step", type=_count, metavar="N", help="list a training step's documents, from 0")
    inspect.add_argument(
        "--context", type=_count, default=64, metavar="N", help="tokens to show on each side (64)"
    )
    training = inspect.add_argument_group("with --step, what the trainer gives to Windows")
    for flag, options in _step_flags().items():
        training.add_argument(flag, **options)
    for command in subparsers.choices.values():  # Only for the help: `main` takes this flag out.
        command.add_argument("--json", action="store_true", help="print one JSON object on standard output")
    return parser


def _step_flags() -> dict[str, dict[str, Any]]:
    number = {"type": _count, "metavar": "N"}
    return {
        "--length": {**number, "help": "the tokens in a window"},
        "--batch-size": {**number, "help": "the windows in one rank's batch"},
        "--world-size": {**number, "help": "the number of ranks"},
        "--seed": {"type": int, "metavar": "N", "help": "decides the order (0)"},
        "--in-order": {"action": "store_true", "default": None, "help": "for seed=None"},
        "--epochs": {**number, "action": "append", "help": "once, or once for each output (1)"},
        "--source": {"metavar": "NAME", "help": "only this source of a mixture"},
        "--then": {"action": "append", "metavar": "URI", "help": "the output that is trained on next"},
        "--state": {"metavar": "FILE", "help": "a state_dict as JSON, if a resume changed the step's size"},
    }


def _count(text: str) -> int:
    """Accept a number in any form that a key accepts, or with commas, as this command prints it."""
    from prep.schema import whole_number

    if (number := whole_number(text.replace(",", ""))) is None:
        raise argparse.ArgumentTypeError(f"it takes a whole number, 0 or more, not {text}")
    return number


def _show_notices() -> None:
    for package in ("prep", "ray_jobs"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [NoticeHandler()], False
        logger.setLevel(logging.INFO)
