"""Cuts the costs that thousands of tiny runs would each pay. Test processes and ranks import this first."""

import gc
import logging
from functools import cache

from wrapt import when_imported

# Most of torch's half a million objects last, and Python would walk them again and again.
gc.set_threshold(20_000)


@when_imported("lightning.fabric.utilities.registry")
def _read_entry_points_once(registry):
    """Each Trainer reads the metadata of every installed package, which is a fifth of a small fit."""
    registry.entry_points = cache(registry.entry_points)


@when_imported("torch")
def _keep_no_traces(_):
    """pytest listens to every logger that does not propagate, and torch then works out a trace of each compilation."""
    logging.getLogger("torch.__trace").propagate = True
