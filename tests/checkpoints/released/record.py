"""Writes the folder `format_1`. Run it only at the commit that added it, whose code is release 0.1.0.

PYTHONPATH=tests:tests/checkpoints/released python tests/checkpoints/released/record.py
"""

import contextlib
import inspect
import json
import os
import tempfile
from importlib import import_module
from pathlib import Path

import torch
from helpers import run_cli
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from released_cases import CASES, FOLDER, RESUMABLE, RUN, STEPS, evaluation, exported, next_losses, prediction
from torch.utils._pytree import tree_map_only

from flashbev_det import configs
from flashbev_det.cli.main import VERBS

WORLD = ["train_scenes=3", "val_scenes=2", "frames=3", "image_width=256", "sweeps=2"]  # The `world` fixture.
MODULES = ("flashbev_ops", "flashbev_det.selective", "flashbev_det.inference", "flashbev_det.models")


def coarse(tensor):
    """Keeps one bit of each mantissa, so that the file compresses well."""
    if tensor.dtype != torch.float32 or tensor.numel() < 200:
        return tensor
    return (tensor.view(torch.int32) & -(2**22)).view(torch.float32)


def store(name, settings, world):
    run_cli("train", *settings, *RUN, f"data.root={world}", f"trainer.max_steps={STEPS}", "output_dir=first")
    content = torch.load("first/checkpoints/last.ckpt", weights_only=True)
    content["flashbev"]["config"]["data"]["root"] = "/data/world"
    content["callbacks"] = {}  # They hold only paths.
    if name not in RESUMABLE:
        del content["optimizer_states"]
    torch.save(tree_map_only(torch.Tensor, coarse, content), FOLDER / f"{name}.ckpt")


def flatten(node, prefix=""):
    if not isinstance(node, dict):
        return {prefix[:-1]: node}
    return {
        key: leaf for name, child in node.items() for key, leaf in flatten(child, f"{prefix}{name}.").items()
    }


def keys(verb, *overrides):
    with initialize_config_module("flashbev_det.configs", version_base="1.3"):
        config = compose(verb, ["output_dir=out", *overrides])
    return flatten(OmegaConf.to_container(config, resolve=True))


def interface():
    """Each verb's keys and defaults, what each config file changes of them, and each public signature."""
    root, train = Path(configs.__file__).parent, keys("train")
    choices = [f"{file.parent.relative_to(root)}={file.stem}" for file in sorted(root.glob("*/**/*.yaml"))]
    # The default experiment sets keys of the camera model, and `common` is only a part of other files.
    apart = {"model=voxelnext": ["experiment=voxelnext"], "data=lidar": ["experiment=voxelnext"]}
    composed = {c: keys("train", c, *apart.get(c, [])) for c in choices if c != "data=common"}
    return {
        "verbs": {verb: keys(verb) for verb in VERBS},
        "choices": {
            " ".join([choice, *apart.get(choice, [])]): {
                key: value for key, value in values.items() if key not in train or train[key] != value
            }
            for choice, values in composed.items()
        },
        "names": {
            f"{module}.{name}": parameters(getattr(import_module(module), name))
            for module in MODULES
            for name in import_module(module).__all__
        },
    }


def parameters(public):
    with contextlib.suppress(ValueError):  # An exception has no signature.
        return [[each.name, each.kind.name] for each in inspect.signature(public).parameters.values()]
    return []


def main():
    FOLDER.mkdir(exist_ok=True)
    world, outputs = Path(tempfile.mkdtemp()), {}
    run_cli("generate", *WORLD, f"output_dir={world}")
    for name, settings in CASES.items():
        os.chdir(tempfile.mkdtemp())
        store(name, settings, world)
        outputs[name] = {"evaluation": evaluation(name, world), "prediction": prediction(name, world)}
        if name in RESUMABLE:
            outputs[name]["next_losses"] = next_losses(name, world)
        if name in ("sum_sparse", "simplebev"):
            outputs[name]["exported"] = exported(name)
    for file, content in (("outputs.json", outputs), ("interface.json", interface())):
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items()]
        (FOLDER / file).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
