"""Images that are left to the device come out as the data workers would have made them."""

import numpy as np
import pytest
import torch
from helpers import TINY, train_settings, writable_copy
from PIL import Image
from pytorch_lightning import Trainer
from torch.utils._pytree import tree_leaves

import flashbev_det as fb
from flashbev_det.core.errors import UserError
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import collate
from flashbev_det.data.loader import DecodingLoader
from flashbev_det.data.sensors.jpegs import Decoder
from flashbev_det.data.tables.root import open_dataset
from flashbev_det.parts import MaskTask
from flashbev_det.parts.build import build_model
from flashbev_det.training.module import BEVModule

AUGMENTED = [
    f"data.augmentation.image_{each}" for each in ("zoom=0.2", "rotation=5", "colour=0.3", "flip=true")
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def decoder(request):
    return torch.device(request.param)


def model_and_dataset(root, *overrides):
    settings = train_settings(*TINY, "data.image_size=[48,96]", *AUGMENTED, *overrides)
    model = build_model(settings.model, pretrained=False)
    return model, build_dataset(open_dataset(root, None), settings.data, model.needs(), "train", augment=True)


def batch_of(dataset, samples=(0, 1)):
    return collate([dataset.drawn(sample, np.random.default_rng(sample)) for sample in samples])


def first_images(dataset):
    return [dataset.split.root / file.decode() for file in dataset.split.keyframes.image_file[0]]


def test_the_device_gives_the_same_batch_up_to_the_filter(world, decoder):
    _, dataset = model_and_dataset(world, "model/time=aligned")
    want, left = batch_of(dataset), batch_of(dataset.leaving_jpegs())
    assert left.frame.past[0].cameras.jpegs.lengths.all() and not left.frame.cameras.images.numel()
    got = left._replace(frame=Decoder(decoder).decoded(left.frame)).to("cpu")
    for own, other in zip(tree_leaves(got), tree_leaves(want), strict=True):
        if own is not None and own.dtype == torch.uint8 and own.ndim == 5:
            error = (own.float() - other).abs().mean()
            shifted = [(own.roll(by, axis).float() - other).abs().mean() for by in (-1, 1) for axis in (3, 4)]
            assert error < min(2, min(shifted) / 2)
        else:
            torch.testing.assert_close(own, other, rtol=0, atol=0, equal_nan=True)


def test_other_files_are_still_decoded_by_the_workers(world, tmp_path, decoder):
    _, dataset = model_and_dataset(writable_copy(world, tmp_path / "world"))
    files = first_images(dataset)
    Image.open(files[0]).save(files[0], "PNG")
    Image.open(files[2]).save(files[2], progressive=True)
    Image.open(files[3]).convert("L").save(files[3])
    other = dataset.split.root / dataset.split.keyframes.image_file[1, 5].decode()
    Image.open(other).save(other, "PNG")
    want, left = [batch_of(each, (0, 2, 1, 0)).frame for each in (dataset, dataset.leaving_jpegs())]
    assert (left.cameras.jpegs.lengths[0] > 0).tolist() == [False, True, False, False, True, True]
    got = Decoder(decoder).decoded(left).to("cpu")
    errors = (got.cameras.images.float() - want.cameras.images).abs().mean((2, 3, 4))
    assert not errors[left.cameras.jpegs.lengths == 0].any() and errors.max() < 3


def test_a_file_that_is_cut_short_is_named(world, tmp_path):
    _, dataset = model_and_dataset(writable_copy(world, tmp_path / "world"))
    file = first_images(dataset)[1]
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(UserError, match=file.name):
        batch_of(dataset.leaving_jpegs())


def test_code_that_may_read_pixels_gets_them(world):
    assert not model_and_dataset(world, "data.augmentation.mix=2")[1].can_leave_jpegs
    model, dataset = model_and_dataset(world)
    assert dataset.can_leave_jpegs
    model.tasks["masks"].__class__ = type("OwnTask", (MaskTask,), {})
    assert model.needs().pixels


@pytest.mark.parametrize("workers", [0, 2])
def test_a_fit_gets_the_same_samples_from_either_decoder(world, decoder, workers, monkeypatch):
    def fit(on_device):
        def note(module, batch, number):
            seen.append((batch.samples.tolist(), batch.frame.cameras.images.float().mean().item()))

        seen = []
        monkeypatch.setattr(BEVModule, "on_train_batch_start", note)
        keys = f"data.gpu_decode={on_device}", f"data.num_workers={workers}", "data.batch_size=3"
        run = train_settings(*TINY, f"data.root={world}", *keys)
        model = fb.build_model(run)
        data = fb.build_data(run, model)
        quiet = {"logger": False, "enable_checkpointing": False, "limit_val_batches": 0}
        trainer = Trainer(accelerator=decoder.type, devices=1, max_steps=14, **quiet)
        trainer.fit(fb.build_module(run, model, data), data)
        assert isinstance(trainer.train_dataloader, DecodingLoader) == on_device
        assert not isinstance(data.train_dataloader(), DecodingLoader)
        return zip(*seen, strict=True)

    (samples, means), (wanted_samples, wanted_means) = fit(True), fit(False)
    assert samples == wanted_samples and means == pytest.approx(wanted_means, abs=0.5)


@pytest.mark.parametrize("ops", ["fused", "tensorized"])
def test_only_the_fused_ops_take_a_decoder_by_default(world, ops, monkeypatch):
    monkeypatch.setattr("flashbev_det.data.loader.has_decoder", lambda device: True)
    run = train_settings(*TINY, f"data.root={world}", f"ops={ops}")
    model = fb.build_model(run)
    data = fb.build_data(run, model)
    trainer = Trainer(
        accelerator="cpu", max_steps=1, limit_val_batches=0, logger=False, enable_checkpointing=False
    )
    trainer.fit(fb.build_module(run, model, data), data)
    assert isinstance(trainer.train_dataloader, DecodingLoader) == (ops == "fused")
