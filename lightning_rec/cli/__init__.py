"""The ``lightning-rec`` command. Subcommands are imported late, so ``doctor`` works when the rest cannot."""

import logging
import sys
import warnings
from argparse import ArgumentParser
from importlib import import_module
from importlib.metadata import version

# Each module has a main(), which parses sys.argv. Lightning starts the other ranks with that same sys.argv.
SUBCOMMANDS = {
    "fit": ("lightning_rec.cli.training", "Train the reference ranker on a file, or on a synthetic click log."),
    "validate": ("lightning_rec.cli.training", "Measure a checkpoint on the validation rows."),
    "test": ("lightning_rec.cli.training", "Measure a checkpoint on every row of a file."),
    "predict": ("lightning_rec.cli.predict", "Write a score for every row of a file, from a checkpoint."),
    "export": ("lightning_rec.cli.export", "Write a checkpoint's model as one file for serving."),
    "consolidate": ("lightning_rec.cli.convert", "Make one ordinary file of a sharded checkpoint."),
    "to-torchrec": ("lightning_rec.cli.convert", "Write a checkpoint as the folder that a TorchRec job loads."),
    "doctor": ("lightning_rec.cli.doctor", "Show versions, devices and kernels, and how to mend a mismatch."),
}


def _subcommand() -> str:
    parser = ArgumentParser("lightning-rec", epilog="Each subcommand has its own --help.")
    parser.add_argument("--version", action="version", version=version("lightning-rec"))
    subparsers = parser.add_subparsers(dest="subcommand", required=True, metavar="SUBCOMMAND")
    for name, (_, summary) in SUBCOMMANDS.items():
        subparsers.add_parser(name, help=summary)
    return str(parser.parse_args(sys.argv[1:2]).subcommand)


def _load_torchrec() -> None:
    """The reference ranker is built on it."""
    from lightning_rec._compat.environment import require_matched_set

    # Importing FBGEMM gives the root logger a handler. If Lightning came after that, it would print each line twice.
    import_module("lightning")
    try:
        require_matched_set()
    except ImportError as error:
        sys.exit(f"lightning-rec: {error}")


def main() -> None:
    subcommand = _subcommand()
    module, _ = SUBCOMMANDS[subcommand]
    if subcommand == "doctor":
        import_module(module).main()
        return
    if not module.endswith("convert"):
        _load_torchrec()

    from lightning_rec.data import DataError

    # Lightning and TorchRec each call something that torch has deprecated, which no user can mend.
    warnings.filterwarnings("ignore", message=r".*isinstance\(treespec, LeafSpec\)")
    logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)
    try:
        import_module(module).main()
    except DataError as error:
        sys.exit(f"lightning-rec: {error}")
