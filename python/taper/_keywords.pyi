# scripts/option_tables.py writes this file from src/workflow/options.def.
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from torch.export import ExportedProgram

from taper._sources import Path

class _Shared0(TypedDict, total=False):
    inputs: Path | Sequence[Path] | None

class _Shared1(TypedDict, total=False):
    example: Any | None

class _Shared2(TypedDict, total=False):
    output: Path | None

class _Shared3(TypedDict, total=False):
    top: int | None

class _Shared4(TypedDict, total=False):
    labels: Path | None

class _Shared5(TypedDict, total=False):
    seed: int | None

class _Shared6(TypedDict, total=False):
    preprocess: Literal["imagenet"] | None
    mean: float | Sequence[float] | Any | None
    std: float | Sequence[float] | Any | None
    crop: float | None

class _Shared7(TypedDict, total=False):
    mode: Literal["eval", "exported"] | None

class _Shared8(TypedDict, total=False):
    resize: bool | None
    model_name: str | None
    device: str | None
    target: str | None
    threads: int | None
    autocast: Literal["bf16", "fp16", "tf32"] | None
    tuning: Path | None
    winograd: bool | None

class _Shared9(TypedDict, total=False):
    static_sizes: bool | None

class _Shared10(TypedDict, total=False):
    cache: Path | None

class _Shared11(TypedDict, total=False):
    cache_limit: int | None

class _Shared12(TypedDict, total=False):
    runs: int | None

class _Shared13(TypedDict, total=False):
    seconds: float | None

class _Shared14(TypedDict, total=False):
    profile: bool | None

class _Shared15(TypedDict, total=False):
    stage: Literal["graph", "kernels", "loops", "source", "binary"] | None

class _Shared16(TypedDict, total=False):
    input_shapes: Sequence[Sequence[int]] | None

class _Shared17(TypedDict, total=False):
    tolerance: float | None

class _Shared18(TypedDict, total=False):
    batch: int | None
    loss: Path | ExportedProgram | Callable[..., Any] | None
    label_smoothing: float | None
    ignore_index: int | None
    class_weights: float | Sequence[float] | Any | None
    teacher: Path | ExportedProgram | Callable[..., Any] | None
    temperature: float | None
    teacher_weight: float | None

class _Shared19(TypedDict, total=False):
    metric: Literal["loss", "accuracy", "top5", "perplexity", "mean_iou", "teacher_agreement", "cosine", "mae", "rmse"] | None
    state: Literal["carry", "reset"] | None

class _Shared20(TypedDict, total=False):
    report: Path | None
    val: Any | None
    epochs: int | None
    steps: int | None
    accumulate: int | None
    save_loss: Path | None
    schedule: Literal["constant", "cosine"] | None
    warmup: int | None
    sync_bn: bool | None
    val_every: int | None
    keep_best: bool | None
    patience: int | None
    shuffle: bool | None
    drop_last: bool | None
    augment: bool | None
    flip: bool | None
    log: Path | None
    checkpoint: Path | None
    checkpoint_every: int | None
    resume: bool | None
    restart: bool | None

class _Shared21(TypedDict, total=False):
    optimizer: Literal["sgd", "adamw"] | None
    lr: float | None
    momentum: float | None
    weight_decay: float | None
    decay: Literal["all", "weights"] | None
    param_groups: Mapping[str, Mapping[str, float]] | Sequence[str] | None
    clip: float | None
    freeze: Sequence[str] | None
    freeze_norms: bool | None

class _Shared22(TypedDict, total=False):
    classes: int | None

class _Shared23(TypedDict, total=False):
    all_models: bool | None

class _Shared24(TypedDict, total=False):
    weight_bits: Literal[8, 4] | None
    group_size: int | None
    kv_bits: Literal[16, 8, 32] | None
    method: Literal["best", "plain"] | None
    mixed_precision: bool | None
    weights_only: bool | None
    per_tensor: bool | None
    full_range: bool | None
    skip: Sequence[str] | None
    preset: Literal["x86", "xnnpack"] | None
    observer: Literal["histogram", "min-max", "moving-average"] | None
    calibration_samples: int | None
    max_drop: float | None
    min_snr: float | None
    check: bool | None
    freeze_norms_after: int | None
    freeze_observers_after: int | None
    like_torchao: bool | None

class _Shared25(TypedDict, total=False):
    data: Any | None
    again: bool | None
    list: bool | None

class _Shared26(TypedDict, total=False):
    name: str | None
    weights: Literal["embedded", "file"] | None
    prepack_all: bool | None
    targets: Sequence[str] | None

class Run(_Shared0, _Shared1, _Shared2, _Shared3, _Shared4, _Shared5, _Shared6, _Shared7, _Shared8, _Shared9, _Shared10, _Shared11): ...
class Bench(_Shared0, _Shared1, _Shared6, _Shared7, _Shared8, _Shared9, _Shared10, _Shared11, _Shared12, _Shared13, _Shared14): ...
class Inspect(_Shared1, _Shared2, _Shared7, _Shared8, _Shared9, _Shared10, _Shared15, _Shared16): ...
class Verify(_Shared0, _Shared1, _Shared6, _Shared7, _Shared8, _Shared9, _Shared10, _Shared17): ...
class Evaluate(_Shared1, _Shared4, _Shared5, _Shared6, _Shared7, _Shared8, _Shared9, _Shared10, _Shared18, _Shared19): ...
class Train(_Shared1, _Shared4, _Shared5, _Shared6, _Shared8, _Shared10, _Shared14, _Shared18, _Shared19, _Shared20, _Shared21, _Shared22): ...
class Quantize(_Shared1, _Shared4, _Shared5, _Shared6, _Shared8, _Shared10, _Shared14, _Shared18, _Shared19, _Shared20, _Shared21, _Shared23, _Shared24): ...
class Tune(_Shared0, _Shared1, _Shared6, _Shared7, _Shared8, _Shared9, _Shared10, _Shared13, _Shared18, _Shared21, _Shared25): ...
class Compile(_Shared1, _Shared5, _Shared7, _Shared8, _Shared9, _Shared10, _Shared23, _Shared26): ...
class Devices(_Shared10): ...
class Program(_Shared5, _Shared7, _Shared8, _Shared10, _Shared11, _Shared16): ...
