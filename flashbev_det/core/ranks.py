"""Launchers tell a process its place in a distributed run through the environment."""

import os

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "SLURM_PROCID")


def is_first_process() -> bool:
    """Say whether this one writes a run's files. Lightning's trainer knows only once it has started."""
    # torchrun's ranks need not be in the order of the SLURM tasks that started it.
    names = ("RANK", "LOCAL_RANK") if "TORCHELASTIC_RUN_ID" in os.environ else RANK_VARIABLES
    return all(os.environ.get(name, "0") == "0" for name in names)
