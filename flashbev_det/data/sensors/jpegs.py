"""A GPU with a JPEG decoder takes the decoding, the warping and the colours off the data workers.

The workers draw the same augmentation as ever, and pass it on as matrices, together with the files.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from torchvision import io

from flashbev_det.core.batch import Batch, Cameras, Frame, Jpegs
from flashbev_det.core.device import NOT_CAPTURING
from flashbev_det.core.errors import UserError
from flashbev_ops import Backend
from flashbev_ops.lowlevel import warp_images

# nvJPEG has over a dozen streams. With CUDA's default of 8 queues, some share one with the training step, and
# the decoding stalls until that ends. CUDA reads this variable when it starts.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

# The A100, the H100 and the B200 decode in hardware. Elsewhere nvJPEG does much of its work on one CPU core.
_WITH_DECODER = (8, 0), (9, 0), (10, 0)
_AHEAD = 2  # Batches.
_END_OF_IMAGE = b"\xff\xd9"


class Encoded(NamedTuple):
    """This is one image of `Jpegs`. Without a file, it stands for an image that is already decoded."""

    file: bytes = b""
    source_from_image: np.ndarray = np.zeros((2, 3))
    colours: np.ndarray = np.eye(3, 4)


def has_decoder(device: torch.device) -> bool:
    is_offered = hasattr(io, "decode_jpeg")  # torchvision has announced its move to another package.
    return is_offered and device.type == "cuda" and torch.cuda.get_device_capability(device) in _WITH_DECODER


def plain_jpeg(image: Image) -> bytes | None:
    """Give the file of an opened image if it is a whole baseline JPEG in colour, as the hardware takes it."""
    if image.format != "JPEG" or image.mode != "RGB" or "progressive" in image.info or "adobe" in image.info:
        return None
    file = image.fp  # type: ignore[attr-defined]
    file.seek(0)
    content: bytes = file.read()
    return content if content.endswith(_END_OF_IMAGE) else None


def packed(images: Sequence[Encoded]) -> Jpegs:
    files, warps, colours = zip(*images, strict=True)
    return Jpegs(
        torch.from_numpy(np.concatenate([np.frombuffer(file, np.uint8) for file in files])),
        torch.tensor([len(file) for file in files]),
        torch.from_numpy(np.stack(warps)).float(),
        torch.from_numpy(np.stack(colours)).float(),
    )


@dataclass(frozen=True)
class Decoder:
    """A decoder turns the JPEGs of batches on the host into images on `device`."""

    device: torch.device
    backend: Backend = "fused"  # Of the warp.

    def ahead(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Decode in another thread, since nvJPEG waits for the GPU, and this one must queue the next step."""
        reader = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

        def decode(batch: Batch) -> Batch:
            if reader is None:
                return batch._replace(frame=self.decoded(batch.frame))
            torch.cuda.set_device(reader.device)  # A new thread starts on the first GPU.
            with NOT_CAPTURING, torch.cuda.stream(_stream(self.device)):
                frame = self.decoded(batch.frame)
                for each in (frame, *frame.past):
                    assert each.cameras is not None
                    each.cameras.images.record_stream(reader)
            return batch._replace(frame=frame)

        with ThreadPoolExecutor(1) as thread:
            pending: deque[Future[Batch]] = deque()
            for batch in batches:
                pending.append(thread.submit(decode, batch))
                if len(pending) > _AHEAD:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def decoded(self, frame: Frame) -> Frame:
        """Decode the JPEGs of a frame and of its past ones, and wait until their images are ready."""
        assert frame.cameras is not None
        images = self._images(frame.cameras)
        if images.is_cuda:  # nvJPEG heeds no stream, so it could overwrite the pixels that a warp awaits.
            torch.cuda.current_stream(self.device).synchronize()
        cameras = frame.cameras._replace(images=images, jpegs=None)
        return frame._replace(cameras=cameras, past=tuple(map(self.decoded, frame.past)))

    def _images(self, cameras: Cameras) -> Tensor:
        jpegs = cameras.jpegs
        assert jpegs is not None
        files = [
            file
            for row, lengths in zip(jpegs.files, jpegs.lengths.tolist(), strict=True)
            for file in row[: sum(lengths)].split(lengths)
        ]
        sources = iter(self._sources([file for file in files if len(file)]))
        images = [next(sources) if len(file) else None for file in files]
        warps, colours = [each.flatten(0, 1).to(self.device, non_blocking=True) for each in jpegs[2:]]
        height, width = cameras.images.shape[-2:]
        rows = cameras.images.to(self.device, non_blocking=True)
        counts = (jpegs.lengths == 0).sum(1).tolist()
        ready = torch.cat([row[:count] for row, count in zip(rows, counts, strict=True)])

        pieces = []  # Neighbours of one size go through the kernel together.
        for shape, places in groupby(range(len(images)), lambda n: getattr(images[n], "shape", None)):
            own = list(places)
            run = slice(own[0], own[-1] + 1)
            if shape is None:
                pieces.append(ready[: len(own)])
                ready = ready[len(own) :]
            else:
                stacked = torch.stack(images[run])  # type: ignore[arg-type]
                pieces.append(warp_images(stacked, warps[run], colours[run], (height, width), self.backend))
        return torch.cat(pieces).unflatten(0, jpegs.lengths.shape)

    def _sources(self, files: list[Tensor]) -> list[Tensor]:
        """Decode files to (3, H, W) each."""
        try:
            return list(io.decode_jpeg(files, io.ImageReadMode.RGB, self.device)) if files else []
        except RuntimeError as error:
            raise UserError(
                f"a JPEG cannot be decoded on the GPU ({str(error).splitlines()[0]}): flashbev check lists "
                "damaged files, and data.gpu_decode=false decodes on the CPU"
            ) from error


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Each stream keeps memory of its own, so all epochs share one."""
    return torch.cuda.Stream(device)
