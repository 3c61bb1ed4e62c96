"""``lightning-rec consolidate`` and ``to-torchrec``, which write a checkpoint in another form."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pickle import UnpicklingError

from lightning_rec.cli import SUBCOMMANDS
from lightning_rec.strategies import consolidate, to_torchrec


def _pair(text: str) -> tuple[str, str]:
    theirs, equals, ours = text.partition("=")
    if not equals:
        raise ArgumentTypeError(f"{text!r} is no pair. Write THEIRS=OURS")
    return theirs, ours


def _arguments(subcommand: str) -> Namespace:
    parser = ArgumentParser(f"lightning-rec {subcommand}", description=SUBCOMMANDS[subcommand][1])
    parser.add_argument("checkpoint", help="what rec_sharded saved")
    parser.add_argument("output", help="the file to write" if subcommand == "consolidate" else "the folder to make")
    parser.add_argument(
        "--trust", action="store_true", help="load with weights_only=False, which runs any code in the checkpoint"
    )
    if subcommand == "to-torchrec":
        parser.add_argument("--like", required=True, help="any checkpoint of the TorchRec job, for its keys and shapes")
        renames = "a part of a key there, and the same part here; may be repeated"
        parser.add_argument("--name", action="append", default=[], type=_pair, metavar="THEIRS=OURS", help=renames)
    return parser.parse_args(sys.argv[2:])


def main() -> None:
    given = _arguments(sys.argv[1])
    try:
        if "like" in given:
            print(to_torchrec(given.checkpoint, given.output, given.like, dict(given.name), not given.trust))
        else:
            consolidate(given.checkpoint, given.output, weights_only=not given.trust)
            print(f"Wrote {given.output}")
    except UnpicklingError:
        sys.exit(
            f"lightning-rec: {given.checkpoint} holds Python objects besides tensors and plain data, "
            "and loading them can run code. If you trust it, add --trust."
        )
    except (OSError, ValueError) as error:
        sys.exit(f"lightning-rec: {error}")
