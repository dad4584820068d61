"""This runs the exported model in its folder. It needs NumPy, Pillow, and ONNX Runtime or torch.

    python run_model.py                    Check that example.npz gives its expected outputs here.
    python run_model.py INPUT=FILE ...     Print the boxes for these images or .npy files, as JSON.

A program imports `Model`. model.json describes every input and output.
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageOps

HERE = Path(__file__).parent

Arrays = dict[str, np.ndarray]


class Model:
    """A model is called with its inputs by name, and gives its outputs by name, as batches."""

    def __init__(self, folder: str | Path = HERE) -> None:
        self.description = json.loads(Path(folder, "model.json").read_text("utf-8"))
        self.run = _load(Path(folder, self.description["file"]), self.description["device"])
        # A temporal model's outputs for its next call.
        self.memory = {
            name: np.zeros(entry["shape"], entry["dtype"])
            for name, entry in self.description["inputs"].items()
            if f"next_{name}" in self.description["outputs"]
        }

    def __call__(self, **inputs: ArrayLike) -> Arrays:
        """Run a batch. One frame needs no batch axis, and points need no padding."""
        given = self.memory | inputs
        entries = self.description["inputs"]
        if set(given) != set(entries):
            raise ValueError(f"the inputs are {[name for name in entries if name not in self.memory]}")
        values = self.run({name: _fitted(name, given[name], entry) for name, entry in entries.items()})
        outputs = dict(zip(self.description["outputs"], values, strict=True))
        self.memory = {name: outputs[f"next_{name}"] for name in self.memory}
        if outputs.get("overflow"):
            raise RuntimeError("these points need an export with a larger room.margin")
        return outputs

    def boxes(self, outputs: Arrays, frame: int = 0) -> list[dict]:
        """List the boxes of one frame of a batch, best first."""
        if "boxes" not in self.description:
            return []
        names = self.description["classes"]
        columns = self.description["boxes"]["columns"]
        rows = zip(*(outputs[name][frame].tolist() for name in ("boxes", "scores", "classes")), strict=True)
        return [
            {"class": names[label], "score": score, **dict(zip(columns, box, strict=True))}
            for box, score, label in rows
            if label >= 0
        ]

    def cameras(
        self, images: Sequence[np.ndarray], intrinsics: ArrayLike, ego_from_cameras: ArrayLike
    ) -> Arrays:
        """Make one frame's inputs for a model that takes the calibration. The images must be undistorted.

        Args:
            images: N of (H, W, 3) uint8 RGB, of any sizes.
            intrinsics: (N, 3, 3), in pixels of those images.
            ego_from_cameras: (N, 4, 4), from frames with x right, y down and z forward.
        """
        settings = self.description["preprocessing"]
        target = np.array(settings["image_size"][::-1])
        nearest = settings.get("resize") == "nearest"
        poses = np.asarray(ego_from_cameras, float)
        ego_from_grid = (
            poses[0][:, [2, 0, 1, 3]] if self.description["grid_follows"] == "camera" else np.eye(4)
        )
        pixels = []
        projections = []
        for image, intrinsic, pose in zip(images, np.array(intrinsics, float), poses, strict=True):
            source = np.array(image.shape[1::-1])
            size = target if nearest else np.round(source * (target / source).max()).astype(int)
            corner = np.round((size - target) * (0.5, settings.get("crop_top", 0)))
            resized = Image.fromarray(image).resize(size.tolist(), Image.Resampling(0 if nearest else 2))
            pixels.append(np.asarray(resized.crop((*corner, *corner + target))).transpose(2, 0, 1))
            intrinsic[:2] *= (size / source)[:, None]
            if nearest:  # As SimpleBEV was published, with no skew and no shift by half a pixel.
                intrinsic[0, 1] = 0
            else:
                intrinsic[:2, 2] += (size / source - 1) / 2 - corner
            projections.append(intrinsic @ np.linalg.solve(pose, ego_from_grid)[:3])
        return {"images": np.stack(pixels), "image_from_ego": np.stack(projections)}


def _load(file: Path, device: str) -> Callable[[Arrays], list[np.ndarray]]:
    if file.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(file, providers=onnxruntime.get_available_providers())
        return lambda inputs: session.run(None, inputs)
    import torch

    package = torch._inductor.aoti_load_package(str(file))

    def run(inputs: Arrays) -> list[np.ndarray]:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # As it was checked.
            outputs = package(*(torch.tensor(values, device=device) for values in inputs.values()))
        return [values.cpu().numpy() for values in outputs]

    return run


def _fitted(name: str, given: ArrayLike, entry: dict) -> np.ndarray:
    """Give an input its type and shape, or refuse it. A package checks neither, and would read anything."""
    shape = tuple(entry["shape"])
    values = np.asarray(given)
    values = values[None] if values.ndim == len(shape) - 1 else values
    if entry["dtype"] != "uint8":
        values = values.astype(entry["dtype"], copy=False)
    if "padding" in entry and values.ndim == 3 and values.shape[1] < shape[1]:
        values = np.pad(values, [(0, 0), (0, shape[1] - values.shape[1]), (0, 0)], constant_values=np.nan)
    if values.shape != shape or values.dtype != entry["dtype"]:
        raise ValueError(f"{name} must be {entry['dtype']} {shape}, not {values.dtype} {values.shape}")
    return np.ascontiguousarray(values)


def check_example(model: Model) -> None:
    """Compare with the example's outputs. Rounding may tip a few scores over a threshold, or past another."""
    example = np.load(HERE / "example.npz")
    outputs = model(**{name: example[name] for name in model.description["inputs"]})
    shares = {name: np.isclose(got, example[name], 0.01, 0.01).mean() for name, got in outputs.items()}
    if "boxes" in model.description:
        del shares["scores"], shares["classes"]
        got, want = [
            np.dstack([each["classes"], each["scores"], each["boxes"][..., :6]])[each["classes"] >= 0]
            for each in (outputs, example)
        ]
        matches = (np.abs(got[:, None] - want) < 0.05).all(-1)
        shares["boxes"] = (matches.any(0).sum() + matches.any(1).sum() + 1) / (len(got) + len(want) + 1)
        print(f"The example has {len(want)} boxes, and the model finds {len(got)}.")
    if wrong := [name for name, share in shares.items() if share < 0.9]:
        sys.exit(f"These outputs are not as expected: {', '.join(wrong)}")
    print("All outputs are as expected.")


def _read(file: str) -> np.ndarray:
    if file.endswith(".npy"):
        return np.load(file)
    return np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("RGB"))


if __name__ == "__main__":
    model = Model()
    files = dict(argument.split("=", 1) for argument in sys.argv[1:] if "=" in argument)
    if len(files) < len(sys.argv) - 1:
        sys.exit(f"{__doc__}The inputs are {', '.join(model.description['inputs'])}.")
    if files:
        print(json.dumps(model.boxes(model(**{name: _read(file) for name, file in files.items()})), indent=1))
    else:
        check_example(model)
