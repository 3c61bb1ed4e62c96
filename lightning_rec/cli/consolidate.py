"""``lightning-rec consolidate``."""

import sys
from argparse import ArgumentParser
from pickle import UnpicklingError

from lightning_rec.strategies import consolidate


def main() -> None:
    parser = ArgumentParser("lightning-rec consolidate", description="Write a checkpoint as one ordinary file.")
    parser.add_argument("checkpoint", help="a directory that rec_sharded saved")
    parser.add_argument("output", help="the file to write")
    parser.add_argument(
        "--trust", action="store_true", help="load with weights_only=False, which runs any code in the checkpoint"
    )
    arguments = parser.parse_args(sys.argv[2:])
    try:
        consolidate(arguments.checkpoint, arguments.output, weights_only=not arguments.trust)
    except UnpicklingError:
        sys.exit(
            f"lightning-rec: {arguments.checkpoint} holds Python objects besides tensors and plain data, "
            "and loading them can run code. If you trust it, add --trust."
        )
    except (OSError, ValueError) as error:
        sys.exit(f"lightning-rec: {error}")
    print(f"Wrote {arguments.output}")
