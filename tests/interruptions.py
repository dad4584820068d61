"""Runs that are stopped at chosen points, in this process or as srun's tasks."""

import json
import multiprocessing
import os
import random
import signal
import socket

import numpy as np
import pytest
import torch
from forks import CONTEXT
from helpers import read_json, run_cli
from pytorch_lightning import Callback
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from flashbev_det.parts import Stage
from flashbev_det.training.callbacks import LogSample
from flashbev_det.training.module import BEVModule

TRUST = "trusted_targets=[interruptions.Noisy]"


class Noisy(Stage):
    """A user's part that draws from every global generator."""

    def forward(self, bev):
        scale = 1 + self.training * (random.random() + np.random.rand()) / 10
        return scale * torch.nn.functional.dropout(bev, 0.2, self.training)


class Counting(Callback):
    """A user's callback with a state."""

    batches = 0

    def on_train_batch_end(self, *_):
        self.batches += 1

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


class TimeLimit(Callback):
    """Signals as SLURM does when a job nears its time limit, which is after the run's second step."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            signal.raise_signal(signal.SIGTERM)


def train(folder, settings, stops=(), resumed=()):
    """Trains to the end, with a resume after each of `stops`. Returns each start's batches and validations.

    A stop is ("term" or "kill", "train" or "validation", the count of training batches that have begun).
    """
    starts, stops = [], list(stops)

    def hook(stage):
        def at_batch_start(module, batch, index):
            count = module.trainer.fit_loop.total_batch_idx + 1
            if stage == "train" or not index:
                starts[-1].append((stage, count, batch.samples.tolist()))
            if stops and stops[0][1:] == (stage, count):
                if stops.pop(0)[0] == "kill":
                    raise SystemExit("killed")  # Nothing is saved on the way out.
                if module.global_rank == module.trainer.world_size - 1:
                    signal.raise_signal(signal.SIGTERM)

        return at_batch_start

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BEVModule, "on_train_batch_start", hook("train"))
        patch.setattr(BEVModule, "on_validation_batch_start", hook("validation"))
        patch.delattr(LogSample, "on_validation_batch_end")  # The pictures take most of the time.
        for remaining in range(len(stops), -1, -1):
            starts.append([])
            if not remaining:
                run_cli("train", *settings, f"output_dir={folder}")
                break
            with pytest.raises(SystemExit, match=r"killed|stopped by SIGTERM"):
                run_cli("train", *settings, f"output_dir={folder}")
            newest = max(folder.glob("checkpoints/*.ckpt"))  # The last if there is one, or else the best.
            settings = [f"resume={newest}", TRUST, *resumed]
    return starts


def assert_same_ends(got, want):
    for name in ("last", "best"):
        ours, theirs = (
            torch.load(run / f"checkpoints/{name}.ckpt", weights_only=True) for run in (got, want)
        )
        assert ours["global_step"] == theirs["global_step"]
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)
    ours, theirs = (json.dumps(read_json(run / "metrics.json") | {"eval_time": 0}) for run in (got, want))
    assert ours == theirs


def logged(run, tag):
    return {event.step: event.value for event in EventAccumulator(f"{run}/tensorboard").Reload().Scalars(tag)}


def whole_and_stopped(folder, settings, stops):
    train(folder / "whole", settings)
    train(folder / "stopped", settings, stops)


def as_tasks(tasks_per_node, function, *arguments):
    """Calls `function` in each task of `srun --ntasks`. They are forked after one import of the product.

    The tasks import `function` by name, so it cannot be in a test file, which only pytest can import.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    tasks = [
        CONTEXT.Process(target=_task, args=(os.environ | meeting | variables, function, arguments))
        for variables in srun(*tasks_per_node)
    ]
    for task in tasks:
        task.start()
    try:
        for task in tasks:
            task.join(timeout=400)
            assert task.exitcode == 0
    finally:
        for task in tasks:
            task.kill()


def _task(environment, function, arguments):
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    function(*arguments)


def srun(*tasks_per_node, **others):
    """The variables of each task of a step."""
    places = [(node, local) for node, count in enumerate(tasks_per_node) for local in range(count)]
    step = {"NTASKS": len(places), "NNODES": len(tasks_per_node), "STEP_ID": 0, "JOB_ID": 4711}
    step |= {"TASKS_PER_NODE": ",".join(map(str, tasks_per_node)), **others}
    return [
        slurm(PROCID=rank, NODEID=node, LOCALID=local, **step) for rank, (node, local) in enumerate(places)
    ]


def slurm(**variables):
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}
