"""`flashbev profile` gives the cost of each part of a checkpoint's or an experiment's model."""

import json
from dataclasses import asdict
from pathlib import Path

import torch

from flashbev_det.checkpoints.files import read_checkpoint
from flashbev_det.cli import written
from flashbev_det.cli.bench.cost import TOTAL, Cost, measure_costs
from flashbev_det.cli.bench.report import describe_system, format_system
from flashbev_det.cli.bench.tables import table
from flashbev_det.cli.program import run_verb
from flashbev_det.core.batch import Frame
from flashbev_det.core.device import allow_tf32, choose_device
from flashbev_det.core.errors import require
from flashbev_det.core.files import replacing_together, scratch_folder, write_file
from flashbev_det.data.building import build_dataset
from flashbev_det.data.dataset import collate
from flashbev_det.data.synthetic.world import generate_world
from flashbev_det.data.tables.index import CAMERAS, RADARS
from flashbev_det.data.tables.root import Index, open_data, open_dataset, open_stored, with_defaults
from flashbev_det.inference.tuned.graphs import check_tuned
from flashbev_det.parts import BEVModel
from flashbev_det.parts.build import build_model
from flashbev_det.parts.runner import describe_ops
from flashbev_det.settings.data import DataSettings, SampleChoice
from flashbev_det.settings.verbs import Generate, Profile, ProfileExperiment
from flashbev_det.viz.frame_writer import chosen_samples, chosen_scenes

_HEADERS = ("Part", "Parameters", "GFLOPs", "Peak MiB", "Eager ms", "Tuned ms")
_GENERATED = "The frame is a generated one of nuScenes' rig. To measure on your own, give data.root."
_UNTRAINED = "The weights are untrained, so NMS may get fewer boxes than it would after training."


def main(settings: Profile | ProfileExperiment, output_dir: Path) -> None:
    device = choose_device(settings.device)
    on_gpu = device.type == "cuda"
    tuned = on_gpu if settings.tuned is None else settings.tuned
    repeats = settings.repeats or (50 if on_gpu else 5)
    model, index, data = _stored(settings) if isinstance(settings, Profile) else _untrained(settings)
    if tuned:
        check_tuned(model, device, settings.ops)
    notes = [_GENERATED] * (index is None) + [_UNTRAINED] * isinstance(settings, ProfileExperiment)
    with replacing_together(output_dir, written.PROFILE, written.PROFILE.patterns) as folder:
        with scratch_folder(output_dir) as scratch:
            frame = _frame(index or _generated(scratch, data, settings.data), data, settings.data, model)
        frame = collate([frame] * settings.batch_size).to(device)
        allow_tf32(False)
        with torch.cuda.device(device if on_gpu else -1):
            costs = measure_costs(model.to(device).eval(), frame, settings.ops, tuned, repeats)
        system = describe_system(device)
        inputs = _shapes(frame)
        report = {
            "total": asdict(costs[TOTAL]),
            "parts": {name: asdict(cost) for name, cost in costs.items() if name != TOTAL},
            "inputs": inputs,
            "system": system,
            "ops": describe_ops(settings.ops, device),
            "tuned": tuned,
            "repeats": repeats,
            "notes": notes,
        }
        write_file(folder / "profile.json", json.dumps(report, indent=2))
    print(
        f"\n{format_system(system)}\nInputs: {', '.join(f'{name} {shape}' for name, shape in inputs.items())}"
    )
    print(_format_costs(costs), *(f"Note: {note}" for note in notes), f"Outputs: {output_dir}", sep="\n")


def _stored(settings: Profile) -> tuple[BEVModel, Index | None, DataSettings]:
    """Load a checkpoint's model and data settings, and open its dataset if that is given or at hand."""
    checkpoint = read_checkpoint(settings.checkpoint)
    model = checkpoint.model(settings.trusted_targets, settings.model.head)
    roots = checkpoint.data.roots
    if settings.data.root or (roots and all(Path(root).expanduser().is_dir() for root in roots)):
        return model, *open_stored(settings.data, checkpoint.data)
    return model, None, settings.data.over(checkpoint.data)


def _untrained(settings: ProfileExperiment) -> tuple[BEVModel, Index | None, DataSettings]:
    """Build an experiment's model, without any download, and open its dataset if it has one."""
    data = with_defaults(settings.data) if settings.data.root else settings.data
    torch.manual_seed(0)
    model = build_model(settings.model, data.classes, pretrained=False)
    model.search_only(data.sectors)
    return model, open_data(data) if data.root else None, data


def _generated(folder: Path, data: DataSettings, choice: SampleChoice) -> Index:
    """Generate two keyframes with as many sweeps, cameras and radars as `data` names, if nuScenes has."""
    require(not (choice.sample or choice.scene or choice.split), "choosing a sample needs a data.root")
    world = Generate(seed=0, train_scenes=1, val_scenes=1, frames=2, image_width=256, workers=1)
    world.sweeps = min((data.sweeps or 1) - 1, 9)
    world.radar_sweeps = min(data.radar_sweeps or 0, 6)
    generate_world(folder, world)
    cameras = data.cameras and CAMERAS[: len(data.cameras)]
    radars = data.radars and RADARS[: len(data.radars)]
    return open_dataset(folder, None, cameras=cameras, radars=radars, cached=False)


def _frame(index: Index, data: DataSettings, choice: SampleChoice, model: BEVModel) -> Frame:
    """Read the chosen sample, or else a scene's last one, since its first has no earlier sweeps."""
    dataset = build_dataset(index, data, model.needs().inputs_only().streamed(), chosen_scenes(choice, index))
    scenes = dataset.split.keyframes.scene
    last = int((scenes == scenes[0]).sum()) - 1
    return dataset[chosen_samples(choice, dataset.split)[0] if choice.sample else last].frame


def _shapes(frame: Frame) -> dict[str, list[int]]:
    inputs = {"images": frame.cameras and frame.cameras.images, "lidar": frame.lidar, "radar": frame.radar}
    return {name: list(tensor.shape) for name, tensor in inputs.items() if tensor is not None}


def _format_costs(costs: dict[str, Cost]) -> str:
    total = costs[TOTAL]
    rows = [
        [
            name,
            f"{cost.parameters:,}",
            f"{cost.flops / 1e9:,.3f}",
            f"{cost.peak_mib:,.1f}",
            f"{cost.eager_ms:,.2f}",
            "-" if cost.tuned_ms is None else f"{cost.tuned_ms:,.2f}",
        ]
        for name, cost in costs.items()
    ]
    columns = len(_HEADERS) - (total.tuned_ms is None)
    held = "" if total.tuned_mib is None else f" The tuned mode holds {total.tuned_mib:,.0f} MiB."
    legend = f"A branch's row includes those of its networks, and a multiply-add is two FLOPs.{held}"
    return f"{table([row[:columns] for row in rows], _HEADERS[:columns])}\n{legend}"


if __name__ == "__main__":
    run_verb("profile")
