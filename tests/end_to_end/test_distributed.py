"""Two real processes on the CPU, started in each way that users start them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from forks import run_file
from helpers import TINY_VOXELNEXT, assert_same_scores, read_json, writable_copy
from interruptions import as_tasks, srun
from timm.layers import BatchNormAct2d

from flashbev_det.models.layers import synchronise

SCORES = [
    "mean_ap",
    "nd_score",
    "vehicle_iou",
    "vehicle_iou_all",
    "active_centres",
    "label_counts",
    "samples",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_two_nodes(verb, *overrides):
    """As srun would start them. Returns each one's exit code, output and errors."""
    job = {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_LOCALID": "0"}
    job |= {
        "SLURM_STEP_ID": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "OMP_NUM_THREADS": "1",
    }
    tasks = [
        subprocess.Popen(
            [sys.executable, "-m", f"flashbev_det.cli.{verb}", *overrides, f"output_dir=node{rank}"],
            env=os.environ | job | {"SLURM_PROCID": rank, "SLURM_NODEID": rank},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [task.communicate(timeout=200) for task in tasks]
    finally:
        for task in tasks:
            task.kill()
    return [(task.returncode, *output) for task, output in zip(tasks, outputs, strict=True)]


def test_two_processes_score_as_one_at_any_batch_size(cli, tiny_run, tmp_path, monkeypatch):
    # In a SLURM job of one task, the run must start the second process itself.
    for name, value in srun(1)[0].items():
        monkeypatch.setenv(name, value)
    # Of nine samples one is repeated, and each process ends with norm statistics of its own.
    settings = [
        "trainer.devices=2",
        "trainer.max_steps=3",
        "trainer.accumulate_grad_batches=2",
        "data.split=train",
    ]
    # Lightning starts it by running the console script again, whose first argument must still be the verb.
    command = [Path(sys.executable).with_name("flashbev"), "train", *tiny_run, *settings, "output_dir=run"]
    log = subprocess.check_output([*command, "model.head.score_threshold=0"], text=True)
    assert log.count("Ops on cpu") == log.count("   NDS ") == 1
    same = ["checkpoint=run/checkpoints/last.ckpt", "data.split=train", "trainer.accelerator=cpu"]
    cli("eval", *same, "data.batch_size=4", "output_dir=one")
    got, want = (read_json(tmp_path / name / "metrics.json") for name in ("run", "one"))
    assert got["samples"] == 9 and 0 < got["active_centres"] < 1
    assert_same_scores(got, want, SCORES)


def test_torchrun_with_fewer_samples_than_processes(cli, checkpoint, shared, tmp_path):
    same = [f"checkpoint={checkpoint}", f"data.root={shared}/nuscenes/keyframes", "trainer.accelerator=cpu"]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    subprocess.run(
        [*launcher, f"--master-port={free_port()}", "-m", "flashbev_det.cli.eval", *same],
        check=True,
        env=os.environ | {"SLURM_PROCID": "1"},
    )
    [folder] = tmp_path.glob("outputs/eval/*")
    cli("eval", *same, "output_dir=one")
    assert_same_scores(read_json(folder / "metrics.json"), read_json(tmp_path / "one/metrics.json"), SCORES)
    [got], [want] = (
        read_json(each / "results_nusc.json")["results"].values() for each in (folder, tmp_path / "one")
    )
    assert len(got) == len(want) > 0


def test_two_nodes_train_though_one_has_no_points_and_no_boxes(cli, world, tmp_path):
    root = writable_copy(world, tmp_path / "root")
    for scan in root.glob("*/LIDAR_TOP/scene-000[12]__*"):  # Six of the nine samples.
        scan.write_bytes(b"")
    settings = [
        f"data.root={root}",
        "data.batch_size=1",
        "data.num_workers=0",
        "data.balance=false",
        "data.augment=false",
    ]
    length = ["trainer.max_steps=3", "trainer.accumulate_grad_batches=2", "trainer.accelerator=cpu"]
    results = on_two_nodes("train", *TINY_VOXELNEXT, *settings, *length, "+trainer.sync_batchnorm=true")
    assert [code for code, _, _ in results] == [0, 0], results
    assert read_json(tmp_path / "node0/metrics.json")["samples"] == 6
    assert not (tmp_path / "node1").exists() and not results[1][1].strip("\n")


def test_one_nodes_divergence_stops_both(cli, tiny_run):
    for code, _, errors in on_two_nodes("train", *tiny_run, "optimizer.lr=1e30"):
        assert code == 1 and "is not finite at step" in errors and "Traceback" not in errors


def test_compiling_is_refused_where_synchronised_norms_would_switch_it_off(cli, tiny_run):
    for code, _, errors in on_two_nodes("train", *tiny_run, "compile=true", "trainer.sync_batchnorm=true"):
        assert code == 1 and "compile=true has no effect with trainer.sync_batchnorm" in errors


def synchronised(rank, folder, rows):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for counts in rows:
        torch.manual_seed(0)
        maps, cotangent = 3 + torch.randn(2, sum(counts), 4, 3, 2, dtype=torch.float64)
        whole, part = (torch.nn.Sequential(torch.nn.BatchNorm2d(4), BatchNormAct2d(4)).double() for _ in "ab")
        synchronise(part)
        want = whole(maps.requires_grad_())
        want.backward(cotangent)
        own = maps.detach().split(counts)[rank].requires_grad_()
        got = part(own)
        got.backward(cotangent.split(counts)[rank])
        torch.distributed.all_reduce(part[1].weight.grad)
        torch.testing.assert_close(
            (got, own.grad, part[1].weight.grad, part.state_dict()),
            (
                want.split(counts)[rank],
                maps.grad.split(counts)[rank],
                whole[1].weight.grad,
                whole.state_dict(),
            ),
        )
    torch.distributed.destroy_process_group()  # Gloo's threads can abort a process that ends while they run.


def test_synchronised_batch_norm_equals_one_over_the_whole_batch(tmp_path):
    as_tasks([2], run_file, __file__, tmp_path)


if __name__ == "__main__":
    synchronised(int(os.environ["SLURM_PROCID"]), sys.argv[1], [(3, 1), (0, 2)])
