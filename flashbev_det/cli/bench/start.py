"""How long the tuned mode's first frame takes in a new process, with empty caches and with filled ones."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

import torch

from flashbev_det.cli.bench.frame import frame_inputs
from flashbev_det.inference.tuned.graphs import FrameGraph
from flashbev_det.models.ops import Ops
from flashbev_det.settings.training import RunSettings


def run_starts(run: RunSettings) -> dict[str, float]:
    """Seconds for each start. Importing, and building the model, are not counted."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ):
        for chosen in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ.pop(chosen, None)
        for mode, compiled in (("true", True), ("graph", False)):
            os.environ.update(FLASHBEV_CACHE=f"{folder}/{mode}", TRITON_HOME=f"{folder}/{mode}-home")
            for start in ("first", "second"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds[f"tuned={mode}, {start}"] = process.submit(_first_frame, run, compiled).result()
    return seconds


def _first_frame(run: RunSettings, compiled: bool) -> float:
    torch.manual_seed(0)
    model, frame = frame_inputs(run, torch.device("cuda"))
    start = time.perf_counter()
    FrameGraph(model, Ops(), compiled)(frame)
    torch.cuda.synchronize()
    return time.perf_counter() - start
