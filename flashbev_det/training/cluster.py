"""The processes that torchrun or srun started become arguments of Lightning's Trainer."""

import logging
import os
import re
import signal
from dataclasses import dataclass
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from flashbev_det.core.errors import require
from flashbev_det.core.ranks import RANK_VARIABLES, is_first_process
from flashbev_det.settings.training import EvalTrainer

log = logging.getLogger(__name__)

_SPECIAL_STEPS = 0xFFFFFFF0  # From here on, SLURM's step ids stand for a batch script or salloc's shell.


class _Torchrun(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """Lightning's check refuses nodes with unequal numbers of processes."""


class _Srun(SLURMEnvironment):
    """This goes by the step. Lightning goes by what the job asked for, of which a step may use any part."""

    def __init__(self) -> None:
        # Lightning's constructor refuses --ntasks, and its requeueing saves at any instant of a step.
        self.auto_requeue = False
        self.requeue_signal = signal.SIGUSR1

    @property
    def main_address(self) -> str:
        nodes = _of_step("NODELIST", "NODELIST", "127.0.0.1")
        return os.environ.get("MASTER_ADDR") or self.resolve_root_node_address(nodes)

    @property
    def main_port(self) -> int:
        """Neighbouring jobs get different ports, and so do the steps of one job."""
        job = int(os.environ.get("SLURM_JOB_ID", 0))
        step = int(os.environ["SLURM_STEP_ID"])
        return int(os.environ.get("MASTER_PORT") or 15000 + (job + 997 * step) % 10000)

    def world_size(self) -> int:
        return int(_of_step("NUM_TASKS", "NTASKS", "1"))

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        """`Launch.arguments` has compared them with the step."""


@dataclass(frozen=True)
class Launch:
    """A launch is the set of processes that a launcher started, of which this is one."""

    launcher: str
    environment: ClusterEnvironment
    nodes: int
    here: int  # The processes on this node.

    def arguments(self, settings: EvalTrainer) -> dict[str, Any]:
        """Every process judges by the totals, so that all refuse or none does, and none is left waiting."""
        processes = self.environment.world_size()
        devices = settings.devices
        started = f"{self.launcher} started {processes} process(es) on {self.nodes} node(s)"
        require(
            settings.num_nodes in (1, self.nodes),
            f"{started}, but trainer.num_nodes is {settings.num_nodes}: set trainer.num_nodes=1 to use those",
        )
        if isinstance(devices, str) and "," in devices:
            devices = [int(number) for number in re.findall(r"\d+", devices)]
        count = len(devices) if isinstance(devices, list) else devices
        require(
            str(devices) in ("1", "-1", "auto") or str(count) == f"{processes / self.nodes:g}",
            f"{started}, but trainer.devices is {devices}: set trainer.devices=1 to use those, "
            "or start one process for each device",
        )
        require(
            not forks(settings.strategy) and not settings.strategy.lower().startswith("single_"),
            f"{started}, which trainer.strategy={settings.strategy} cannot join: set trainer.strategy=auto",
        )
        return {"num_nodes": self.nodes, "devices": devices if isinstance(devices, list) else self.here}


def find_launch() -> Launch | None:
    """Find the launch, or None if this process was started alone and Lightning must start any others."""
    if TorchElasticEnvironment.detect():
        nodes = int(os.environ["GROUP_WORLD_SIZE"])
        here = int(os.environ["LOCAL_WORLD_SIZE"])
        return Launch("torchrun", _Torchrun(), nodes, here)
    srun = _Srun()
    if int(os.environ.get("SLURM_STEP_ID", _SPECIAL_STEPS)) >= _SPECIAL_STEPS or srun.world_size() == 1:
        return None
    # A command that is typed into `srun --pty bash` has the variables of all tasks, but runs only once.
    in_shell = "SLURM_PTY_PORT" in os.environ or srun.job_name() == "bash"
    if in_shell and os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        require(
            srun.global_rank() == 0,
            "srun's tasks cannot be told from an interactive shell, so the first runs alone: "
            "let srun start flashbev itself, or use `exec flashbev` in your script",
        )
        return None
    nodes = int(_of_step("NUM_NODES", "NNODES", "1"))
    even = f"{-(-srun.world_size() // nodes)}(x{nodes})"
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", _of_step("TASKS_PER_NODE", "TASKS_PER_NODE", even))
    tasks = [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]  # As in "2(x3),1".
    return Launch("srun", srun, nodes, tasks[srun.node_rank()])


def forks(strategy: str) -> bool:
    """Tell whether Lightning would work in child processes only, which hand back only the weights."""
    return any(word in strategy.lower() for word in ("spawn", "fork", "notebook"))


def own_environment() -> list[ClusterEnvironment]:
    """Make Lightning start the processes itself. Anywhere in a SLURM job, it would rely on srun."""
    return [LightningEnvironment()] if "SLURM_NTASKS" in os.environ else []


def check_own_start(trainer: Trainer) -> None:
    """Without a launch, refuse to wait for processes that nobody starts."""
    processes = trainer.num_devices * trainer.num_nodes
    require(
        is_first_process() or processes > 1,
        f"one of {', '.join(RANK_VARIABLES)} names a rank: set trainer.devices and trainer.num_nodes",
    )
    if isinstance(getattr(trainer.strategy, "cluster_environment", None), LightningEnvironment):
        has_port = "MASTER_PORT" in os.environ
        require(
            trainer.num_nodes == 1 or (has_port and {"NODE_RANK", "GROUP_RANK"} & set(os.environ)),
            f"trainer.num_nodes is {trainer.num_nodes}, but nothing started the other nodes: set "
            "trainer.num_nodes=1, or start one process for each device with srun or torchrun",
        )
        require(
            processes == 1 or has_port or "LOCAL_RANK" not in os.environ,
            "LOCAL_RANK is set, but no launcher started the other processes: unset it",
        )
    if is_first_process() and (tasks := int(os.environ.get("SLURM_NTASKS", 1))) > processes:
        log.warning(
            "The job has %d tasks, but this run has %d process(es): start it with srun to use them all.",
            tasks,
            processes,
        )


def _of_step(step_name: str, job_name: str, default: str) -> str:
    """Read the step's variable, or the job's, which srun overwrites unless it has --preserve-env."""
    return os.environ.get(f"SLURM_STEP_{step_name}") or os.environ.get(f"SLURM_{job_name}", default)
