"""This process's place in a distributed run."""

import os

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID")


def is_first_process() -> bool:
    """Whether this one writes a run's files. Lightning's trainer knows only once it has started."""
    return all(os.environ.get(name, "0") == "0" for name in RANK_VARIABLES)
