"""A training run stores these settings, among them the groups `optimizer` and `trainer`."""

import math
from dataclasses import dataclass, field
from typing import Any

from flashbev_det.core.errors import require
from flashbev_det.settings.data import DataSettings
from flashbev_det.settings.ops import Ops
from flashbev_det.settings.schema import Config, flatten, key
from flashbev_det.settings.scoring import ScoringRules

_CURVES = ("linear", "cosine")


def _unlisted(limits: tuple[int, ...] = ()) -> Any:
    """Declare an argument of Lightning's Trainer that `+trainer.NAME=` adds. None leaves it to Lightning."""
    return key("", None, limits=limits)


@dataclass(kw_only=True)
class OptimizerSettings:
    """The optimizer is AdamW or Muon, on a one-cycle schedule."""

    method: str = key(
        "The optimizer. Muon leaves all but convolutions to AdamW.", "adamw", choices=("adamw", "muon")
    )
    lr: float | None = key("The peak learning rate; null to scale base_lr to the step's samples.")
    base_lr: float | None = key("The peak rate of a step that has base_samples.", None)
    base_samples: int | None = key("Those samples. The rate goes with their root.", None, limits=(1,))
    weight_decay: float = key("AdamW's weight decay.", limits=(0,))
    warmup: float = key("The share of the steps before the peak.")
    start: float = key("The first learning rate, as a share of the peak.", 0.04, limits=(0, 1))
    end: float = key("The last learning rate, as a share of the peak.", 0.0, limits=(0, 1))
    rise: str = key("The curve up to the peak.", "linear", choices=_CURVES)
    fall: str = key("The curve down from the peak.", "cosine", choices=_CURVES)
    beta1: list[float] = key("AdamW's first beta at both ends of the cycle, and at its peak.", [0.9, 0.9])
    beta2: float = key("AdamW's second beta.", 0.99)
    lr_factors: Any = key("Factors on the learning rate of parts, as in {encoder:0.1}.", None)

    def __post_init__(self) -> None:
        self.lr_factors = _factors("optimizer.lr_factors", self.lr_factors, "{encoder:0.1}")
        for name, rate in (("lr", self.lr), ("base_lr", self.base_lr)):
            require(rate is None or 0 < rate < math.inf, f"optimizer.{name} must be positive, not {rate}")
        require(
            self.lr or (self.base_lr and self.base_samples),
            "optimizer.lr is needed, or else optimizer.base_lr and optimizer.base_samples",
        )
        require(0 < self.warmup < 1, f"optimizer.warmup must be between 0 and 1, not {self.warmup}")
        require(
            len(self.beta1) == 2 and all(0 <= beta < 1 for beta in (*self.beta1, self.beta2)),
            "optimizer.beta1 must be two numbers and beta2 one, each from 0 to below 1",
        )

    def peak_rate(self, samples: int) -> float:
        """Give the peak learning rate for steps of so many samples, over all processes."""
        if self.lr is not None:
            return self.lr
        assert self.base_lr and self.base_samples
        return self.base_lr * math.sqrt(samples / self.base_samples)


@dataclass(kw_only=True)
class EvalTrainer:
    """These are arguments of Lightning's Trainer."""

    accelerator: str = key("Where to run: auto, cpu or gpu.", "auto")
    devices: Any = key("Devices on each node. Under torchrun or srun, 1 stands for those launched.", "auto")
    num_nodes: int = key("Nodes. Under torchrun or srun, 1 stands for those launched.", 1, limits=(1,))
    strategy: str = key("Lightning's strategy for several devices.", "auto")
    precision: Any = key("32-true, bf16-mixed or 16-mixed.", "32-true")
    limit_val_batches: int | float | None = key(
        "Validate on so many batches, or on this share.", None, limits=(0,)
    )
    deterministic: bool = key("Whether to use only deterministic algorithms.", False)
    enable_progress_bar: bool = key("Whether to show a progress bar.", True)
    logger: Any = key("Further Lightning loggers, each with a _target_; false for none at all.", None)
    callbacks: Any = key("Further Lightning callbacks, each with a _target_.", None)
    barebones: bool | None = _unlisted()
    benchmark: bool | None = _unlisted()
    default_root_dir: str | None = _unlisted()
    detect_anomaly: bool | None = _unlisted()
    enable_autolog_hparams: bool | None = _unlisted()
    enable_checkpointing: bool | None = _unlisted()
    enable_model_summary: bool | None = _unlisted()
    fast_dev_run: int | bool | None = _unlisted(limits=(0,))
    inference_mode: bool | None = _unlisted()
    model_registry: str | None = _unlisted()
    profiler: str | None = _unlisted()
    use_distributed_sampler: bool | None = _unlisted()
    plugins: Any = _unlisted()

    def __post_init__(self) -> None:
        require(
            not isinstance(self.devices, int) or self.devices > 0 or self.devices == -1,
            f"trainer.devices must be positive, not {self.devices}",
        )


@dataclass(kw_only=True)
class TrainerSettings(EvalTrainer):
    """Training takes these arguments of Lightning's Trainer too."""

    sync_batchnorm: bool = key("Whether batch norms take their statistics over all processes.", False)
    max_steps: int | None = key("The run's length in steps.", None)
    max_epochs: int | None = key("The run's length in epochs, if that comes first.", None)
    max_samples: int | None = key("Its length in samples, if both of those are null.", None, limits=(1,))
    accumulate_grad_batches: int = key("Batches in an optimizer step.", 1)
    gradient_clip_val: float | None = key("The largest norm of a step's gradient.", None, limits=(0,))
    val_check_interval: int | float | None = key("Batches between validations, counted across epochs.", None)
    check_val_every_n_epoch: int | None = key("Epochs between validations; replaces the interval.", None)
    limit_train_batches: int | float | None = key("An epoch has so many batches, or this share.", None)
    num_sanity_val_steps: int = key("Validation batches to try before training.", 0)
    log_every_n_steps: int = key("Steps between two entries in TensorBoard.", 1, limits=(0,))
    gradient_clip_algorithm: str | None = _unlisted()
    max_time: Any = _unlisted()
    min_epochs: int | None = _unlisted(limits=(0,))
    min_steps: int | None = _unlisted(limits=(0,))
    overfit_batches: int | float | None = _unlisted(limits=(0,))
    reload_dataloaders_every_n_epochs: int | None = _unlisted(limits=(0,))

    def __post_init__(self) -> None:
        super().__post_init__()
        intervals = ("val_check_interval", "check_val_every_n_epoch")
        for name in (*intervals, "accumulate_grad_batches", "limit_train_batches"):
            value = getattr(self, name)
            require(value is None or value > 0, f"trainer.{name} must be positive, not {value}")
        # To Lightning, -1 means no limit.
        for name, lowest in (("max_steps", 0), ("max_epochs", 1), ("num_sanity_val_steps", 0)):
            value = getattr(self, name)
            require(
                value in (None, -1) or value >= lowest,
                f"trainer.{name} must be at least {lowest}, not {value}",
            )


@dataclass(kw_only=True)
class RunSettings:
    """These are a training run's settings, as its checkpoints and its `config.yaml` store them."""

    data: DataSettings
    model: Config  # Constructors' arguments. `settings.model` checks and describes them.
    ops: Ops
    trainer: TrainerSettings
    seed: int = key("Seeds the weights, the data order and the augmentation.", limits=(0, 2**31 - 1))
    tf32: bool = key("Whether float32 convolutions and matrix products may use TF32.")
    cuda_graph: bool = key("Whether a GPU replays the forward and backward pass as one graph.", False)
    compile: bool = key("Whether a GPU runs compiled parts instead, after a minute's wait.", False)
    checkpoint_every: int = key("Steps between checkpoints; 0 saves at the end only.", limits=(0,))
    optimizer: OptimizerSettings
    scoring: ScoringRules = field(default_factory=ScoringRules)
    threads: int | None = key(
        "Torch's threads on the CPU; by default one for each core.", None, limits=(1, 1024)
    )
    freeze: list[str] = key("Parts whose weights and norm statistics stay as they are, as in [encoder].", [])
    ema: float | None = key("The decay of a moving average of the weights, which is what is scored.", None)
    early_stopping: int | None = key("Stop after so many validations without a new best.", None, limits=(1,))
    loss_weights: Any = key("Factors on loss terms, by their logged names, as in {heat:2}.", None)

    def __post_init__(self) -> None:
        require(self.ema is None or 0 < self.ema < 1, f"ema must be between 0 and 1, not {self.ema}")
        self.loss_weights = _factors("loss_weights", self.loss_weights, "{heat:2}")


def _factors(path: str, value: object, example: str) -> dict[str, float] | None:
    """Check factors, and return them by their dotted names, of which Hydra may have made nested groups."""
    if value is None or value == {}:
        return None
    factors = dict(flatten(value))
    require(
        isinstance(value, dict)
        and all(type(each) in (int, float) and 0 <= each < math.inf for each in factors.values()),
        f"{path} must give names a number of at least 0, as in {example}, not {value}",
    )
    return {name: float(each) for name, each in factors.items()}
