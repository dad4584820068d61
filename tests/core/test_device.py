"""A GPU that torch cannot use is reported with its cause. The machines are mocks."""

import pytest
import torch

from flashbev_det.core import device as gpus
from flashbev_det.core.device import choose_accelerator, choose_device
from flashbev_det.core.errors import UserError
from flashbev_det.inference import Predictor

OLD = "The NVIDIA driver on your system is too old (found version 11040). Please update your GPU driver by"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """By default a T4 whose driver is too old for torch."""

    def init():
        raise RuntimeError(OLD)

    def set_up(smi="echo Tesla T4, 470.82", cuda="13.0", working=(), builds="sm_75 sm_80 sm_90", files=None):
        if smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{smi}\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        for name, text in (files or {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(working))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(working))
        monkeypatch.setattr(torch.cuda, "get_device_capability", working.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU")
        monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)
        monkeypatch.setattr(torch.cuda, "init", init)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(gpus, "_ROOT", tmp_path)
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return set_up


def pci(vendor, kind):
    return {"sys/bus/pci/devices/0/vendor": f"{vendor}\n", "sys/bus/pci/devices/0/class": f"{kind}\n"}


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ({}, "driver 470.82: The NVIDIA driver"),
        ({"cuda": None}, "built without CUDA"),
        ({"working": [(6, 1)]}, "Some GPU, which is sm_61"),
        ({"working": [(12, 0)]}, "which is sm_120, but only for sm_75, sm_80, sm_90"),
        ({"working": [(7, 0)], "builds": "sm_75 compute_75"}, "which is sm_70"),
        ({"smi": "exit 18", "files": {"dev/nvidia0": ""}}, "cannot use this machine's NVIDIA GPU"),
        ({"smi": None, "files": pci("0x10de", "0x030200")}, "cannot use this machine's NVIDIA GPU"),
    ],
)
def test_auto_warns_and_asking_for_the_gpu_is_refused(machine, caplog, setup, cause):
    machine(**setup)
    assert choose_device("auto").type == choose_accelerator("auto", "auto") == "cpu"
    assert [record.levelname for record in caplog.records if cause in record.message] == ["WARNING"] * 2
    for ask in (lambda: choose_device("cuda"), lambda: choose_accelerator("gpu", "auto")):
        with pytest.raises(UserError) as refusal:
            ask()
        assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("setup", "device"),
    [
        ({"smi": None}, "cpu"),
        ({"smi": "exit 9"}, "cpu"),  # A login node has the tools, and no GPU.
        ({"smi": "exit 6", "files": {"dev/nvidia0": ""}}, "cpu"),  # A job that was given none of the GPUs.
        ({"smi": None, "files": pci("0x10de", "0x060400") | {"dev/nvidiactl": ""}}, "cpu"),
        ({"smi": None, "files": pci("0x1002", "0x030000")}, "cpu"),
        ({"working": [(8, 9)]}, "cuda"),
        ({"working": [(12, 0)], "builds": "sm_90 compute_90"}, "cuda"),
        ({"working": [(9, 0)], "builds": "sm_90a"}, "cuda"),
        ({"working": [(9, 4)], "builds": "gfx942", "cuda": None}, "cuda"),
    ],
)
def test_no_gpu_or_one_that_works_is_no_cause_for_a_warning(machine, caplog, setup, device):
    machine(**setup)
    assert (choose_device(None).type, choose_accelerator("auto", "auto"), caplog.text) == (device, "auto", "")


@pytest.mark.parametrize(("visible", "warns"), [("", False), ("-1", False), ("0,1", True), ("GPU-8f6", True)])
def test_hidden_gpus_and_asking_for_the_cpu_are_quiet(machine, caplog, monkeypatch, visible, warns):
    machine()
    assert choose_device("cpu").type == choose_accelerator("cpu", "auto") == "cpu" and not caplog.text
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert choose_device("auto").type == "cpu" and bool(caplog.text) == warns


def test_a_good_gpu_beside_an_old_one_can_be_chosen(machine):
    machine(working=[(6, 1), (9, 0)])
    assert choose_device("cuda:1").index == 1 and choose_accelerator("gpu", "auto") == "gpu"
    with pytest.raises(UserError, match="no such GPU"):
        choose_device("cuda:2")


def test_cuda_is_not_started_before_a_fork(machine, monkeypatch):
    machine(working=[(9, 0)])
    monkeypatch.delattr(torch.cuda, "get_device_capability")
    assert choose_accelerator("auto", "ddp_fork") == "auto"


def test_the_trainer_warns(checkpoint, machine, cli, capsys):
    machine()
    cli("eval", f"checkpoint={checkpoint}", "trainer.limit_val_batches=1")
    assert capsys.readouterr().out.count("WARNING: running on the CPU") == 1


def test_the_predictor_and_its_verb_warn(checkpoint, machine, cli, caplog, capsys):
    machine()
    assert Predictor(checkpoint).device.type == "cpu" and "too old" in caplog.text
    cli("predict", f"checkpoint={checkpoint}", "pictures=false")
    assert capsys.readouterr().out.count("WARNING: running on the CPU") == 1
