"""Each way to start a run either shares out all the data, or is refused with advice that works."""

import os
from unittest.mock import patch

import pytest
import torch
from helpers import data_settings, needs
from interruptions import slurm, srun
from pytorch_lightning.accelerators import CUDAAccelerator
from pytorch_lightning.utilities import rank_zero_only

from flashbev_det.core.errors import UserError
from flashbev_det.core.ranks import is_first_process
from flashbev_det.data.loader import NuScenesData
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.settings.training import EvalTrainer
from flashbev_det.training.trainer import build_trainer
from flashbev_ops import BEVGrid


@pytest.fixture(autouse=True)
def own_rank(monkeypatch):
    """Building a trainer sets this for the whole process."""
    monkeypatch.setattr(rank_zero_only, "rank", 0)


@pytest.fixture(scope="module")
def data(world):
    """Without the class balance, which repeats some samples and skips others."""
    small = "data.batch_size=1", "data.num_workers=0", "data.image_size=[32,64]"
    settings = data_settings(*small, "data.balance=false")
    grid = BEVGrid((-8, 8, 4), (-8, 8, 4), (0, 1, 1))
    return NuScenesData(open_dataset(world, None), settings, needs(grid), seed=0)


def trainer_in(variables, **keys):
    """Call it within `patch.dict(os.environ)`."""
    os.environ.update(variables)
    settings = EvalTrainer(**{"accelerator": "cpu", "devices": 1} | keys)
    return build_trainer(settings, tf32=False, callbacks=[], logger=False)


def sbatch(**variables):
    return slurm(JOB_ID=4711, JOB_NAME="job.sh", PROCID=0, LOCALID=0, NODEID=0, **{"NNODES": 1} | variables)


def torchrun(*per_node):
    places = [(node, local) for node, count in enumerate(per_node) for local in range(count)]
    names = "RANK", "GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "WORLD_SIZE"
    values = [
        (n, node, local, per_node[node], len(per_node), len(places)) for n, (node, local) in enumerate(places)
    ]
    return [dict(zip(names, map(str, each), strict=True), TORCHELASTIC_RUN_ID="a") for each in values]


ALONE = {
    "sbatch": sbatch(),
    "sbatch --ntasks=1": sbatch(NTASKS=1),
    "sbatch --ntasks=4": sbatch(NTASKS=4),
    "sbatch --ntasks-per-node=2": sbatch(NTASKS=2, NTASKS_PER_NODE=2),
    "sbatch --nodes=2": sbatch(NTASKS=2, NTASKS_PER_NODE=1, NNODES=2),
    "salloc": slurm(JOB_ID=4711, JOB_NAME="interactive", NTASKS=2, NNODES=1),
    "salloc's own step": srun(2, STEP_ID=4294967290)[0],
    "srun -n 1": srun(1)[0],
    "srun -n 1 in a larger job": srun(2, NTASKS_PER_NODE=2, STEP_NUM_TASKS=1)[0],
    "srun --pty bash": srun(2, JOB_NAME="bash")[0],
    "srun --pty zsh": srun(2, JOB_NAME="zsh", PTY_PORT=1)[0],
}
LAUNCHED = {
    "srun -n 2": (srun(2), {}),
    "srun --ntasks-per-node=2": (srun(2, 2, NTASKS_PER_NODE=2, TASKS_PER_NODE="2(x2)"), {}),
    "with devices": (srun(2, 2), {"devices": 2}),
    "with nodes": (srun(2, 2), {"num_nodes": 2}),
    "with both": (srun(2, 2), {"devices": 2, "num_nodes": 2, "strategy": "ddp"}),
    "with auto": (srun(3), {"devices": "auto"}),
    "a part of the job": (srun(2, NTASKS_PER_NODE=4), {}),
    "uneven": (srun(2, 2, 1, TASKS_PER_NODE="2(x2),1"), {}),
    "uneven, with the mean": (srun(3, 1), {"devices": 2}),
    "srun in salloc": (srun(2, JOB_NAME="interactive"), {}),
    "srun in a shell's job": (srun(2, JOB_NAME="bash", PTY_PORT=1, TASK_PID=os.getpid()), {}),
    "torchrun": (torchrun(2), {}),
    "uneven torchrun": (torchrun(1, 3), {}),
    "torchrun in sbatch": ([sbatch(NTASKS=4) | each for each in torchrun(2)], {}),
    "srun torchrun": ([a | b for a, b in zip(srun(1, 1)[::-1], torchrun(1, 1), strict=True)], {}),
}


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("name", ALONE)
def test_a_lone_process_starts_the_others_itself(name, devices):
    with patch.dict(os.environ):
        trainer = trainer_in(ALONE[name], devices=devices)
        assert trainer.world_size == devices and is_first_process()
        if devices > 1:
            assert not trainer.strategy.cluster_environment.creates_processes_externally
            assert trainer_in({"LOCAL_RANK": "3", "MASTER_PORT": "1"}, devices=devices).global_rank == 3


@pytest.mark.parametrize("name", LAUNCHED)
def test_launched_processes_share_all_the_data(name, data):
    (processes, keys), shares = LAUNCHED[name], []
    for rank, variables in enumerate(processes):
        with patch.dict(os.environ):
            data.trainer = trainer = trainer_in(variables, **keys)
            assert (trainer.global_rank, trainer.world_size) == (rank, len(processes))
            assert is_first_process() == (rank == 0) and trainer.local_rank < trainer.num_devices
            assert trainer.strategy.cluster_environment.creates_processes_externally
            loaders = data.train_dataloader(), data.val_dataloader()
            shares.append([[int(batch.samples) for batch in loader] for loader in loaders])
    for size, of_processes in zip((9, 6), zip(*shares, strict=True), strict=True):
        in_turn = [sample for step in zip(*of_processes, strict=True) for sample in step]
        assert sorted(in_turn[:size]) == list(range(size)) and len(in_turn) < size + len(processes)


@pytest.mark.parametrize(
    ("processes", "keys", "advice"),
    [
        (srun(2), {"devices": 4}, "devices=1"),
        (srun(1, 1), {"devices": 4, "num_nodes": 2}, "devices=1"),
        (srun(2, 1), {"devices": 2}, "devices=1"),
        (srun(2), {"num_nodes": 2}, "num_nodes=1"),
        (srun(2), {"strategy": "ddp_spawn"}, "strategy=auto"),
        (srun(2), {"strategy": "single_device"}, "strategy=auto"),
        (torchrun(1), {"devices": 2}, "devices=1"),
        (torchrun(2), {"num_nodes": 2}, "num_nodes=1"),
        ([sbatch(NTASKS=2, NNODES=2) | {"MASTER_PORT": "1"}], {"num_nodes": 2}, "num_nodes=1"),
        ([{}], {"num_nodes": 2, "devices": 2}, "num_nodes=1"),
    ],
)
def test_every_process_refuses_a_mismatch_and_the_advice_works(processes, keys, advice):
    name, value = advice.split("=")
    for variables in processes:
        with patch.dict(os.environ):
            with pytest.raises(UserError, match=f"set trainer.{advice}"):
                trainer_in(variables, **keys)
            trainer_in(variables, **keys | {name: int(value) if value.isdigit() else value})


@pytest.mark.parametrize(
    ("variables", "devices", "message"),
    [(srun(2, JOB_NAME="bash")[1], 1, "exec flashbev"), ({"LOCAL_RANK": "0"}, 2, "unset it")],
)
def test_a_process_that_would_wait_in_vain_is_refused(variables, devices, message):
    with patch.dict(os.environ), pytest.raises(UserError, match=message):
        trainer_in(variables, devices=devices)


def test_nodes_can_be_started_by_hand():
    with patch.dict(os.environ):
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "NODE_RANK": "1"}
        assert trainer_in(variables, devices=2, num_nodes=2).global_rank == 2


def test_unused_tasks_are_pointed_out(caplog):
    with patch.dict(os.environ):
        trainer_in(sbatch(NTASKS=2, NTASKS_PER_NODE=2))
    assert "The job has 2 tasks, but this run has 1" in caplog.text


def test_a_task_that_sees_only_its_own_gpu_is_told_what_to_change(monkeypatch):
    monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr("flashbev_det.core.device.why_unusable", lambda _: None)
    with patch.dict(os.environ), pytest.raises(UserError, match="--gpus-per-node in place of"):
        trainer_in(srun(2)[0], accelerator="cuda")


def test_each_step_meets_on_its_own_first_node_and_port():
    places = []
    for step, nodes in enumerate(["gpu[01-02]", "gpu[03,04]"]):
        with patch.dict(os.environ):
            variables = srun(1, 1, STEP_ID=step, NODELIST="gpu[01-04]", STEP_NODELIST=nodes)[1]
            cluster = trainer_in(variables).strategy.cluster_environment
            places.append((cluster.main_address, cluster.main_port))
    assert [node for node, _ in places] == ["gpu01", "gpu03"] and places[0][1] != places[1][1]


@pytest.mark.parametrize("name", ["NODE_RANK", "GROUP_RANK"])
def test_a_second_node_that_is_started_by_hand_writes_nothing(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert not is_first_process()
