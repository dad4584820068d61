"""A flag goes from the device to the host, which waits for it only when it reads it."""

import torch
from torch import Tensor


class Flag:
    """A flag is false until it is sent. A CUDA graph may send it midway, and the host then goes on early."""

    def __init__(self, device: torch.device) -> None:
        is_gpu = device.type == "cuda"
        self.value = torch.zeros((), dtype=torch.bool, pin_memory=is_gpu)
        # Without `blocking`, the waiting thread would spin on a core that the data workers need.
        self.arrived = torch.cuda.Event(blocking=True, external=True) if is_gpu else None

    def send(self, value: Tensor) -> "Flag":
        self.value.copy_(value, non_blocking=self.arrived is not None)
        if self.arrived is not None:
            self.arrived.record()
        return self

    def __bool__(self) -> bool:
        if self.arrived is not None:
            self.arrived.synchronize()
        return bool(self.value)
