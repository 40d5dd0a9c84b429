"""Quantization: calibration, and then training if it is asked for."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from taper import _native
from taper._data import Data, require_counts
from taper._errors import note
from taper._sources import TRAINING_OPTIONS, Path, Source, make_options, refuse_options
from taper._training import Job, Plan, Report, check_request, default_rate

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

# These defaults are the command's, and a test holds the two to the same results.
CALIBRATION_SAMPLES, CALIBRATION_SAMPLES_FOR_TRAINING = 1024, 256
RATES = {"adamw": 1e-4, "sgd": 1e-3}


def start(source: Source, settings: _native.OptionsHandle) -> _native.QuantizerHandle:
    quantizer = _native.quantizer_create(source.handle, settings)
    for text in _native.quantizer_notes(quantizer):
        note(text)
    return quantizer


def calibrate(quantizer: _native.QuantizerHandle, job: Job, samples: int) -> None:
    for batch in map(job.unpack, job.data):
        _native.quantizer_calibrate(quantizer, job.inputs_of(batch))
        samples -= batch.rows
        if samples <= 0:
            return


def training_defaults(job: Job, plan: Plan) -> dict[str, object]:
    freeze_after = plan.total - plan.total // 3 if plan.total else None
    return {
        "observer": "moving-average",
        "momentum": 0.9,
        "weight_decay": 0,
        "freeze_norms_after": freeze_after,
        "freeze_observers_after": freeze_after,
    }


def quantize(
    model: Path | ExportedProgram | Module,
    data: Any,
    output: Path,
    *,
    calibration_samples: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch: int | None = None,
    shuffle: bool | None = None,
    lr: float | None = None,
    schedule: Literal["constant", "cosine"] = "cosine",
    warmup: int = 0,
    seed: int = 0,
    on_step: Callable[[int, float], object] | None = None,
    **options: object,
) -> Report:
    """Writes the model in 8 bits to `output`, a .pt2 file. It calibrates on the start of `data`,
    which needs no labels. Given `epochs` or `steps`, it then trains with quantization simulated.

    `data` and `on_step` are as for `train`; a path or an ExportedProgram needs no data for
    `weights_only=True`. The other keywords mean what the flags of `taper quantize` do.
    """
    options = check_request(output, options)
    require_counts(calibration_samples=calibration_samples)
    trains = epochs is not None or steps is not None
    if not trains:
        given = options | {"lr": lr, "warmup": warmup or None}
        refuse_options(given, ("lr", "warmup", *TRAINING_OPTIONS), "training: give epochs or steps")
    if os.fspath(output).endswith(".safetensors"):
        raise ValueError("a quantized model is a new program, so the output must be a .pt2 file")
    if data is None and options.get("weights_only") and not trains:
        _native.quantizer_save(start(Source(model), make_options(options)), os.fsencode(output))
        return Report(losses=[])

    batches = Data(data, batch, shuffle, seed)
    plan = Plan(batches, epochs, steps, schedule, warmup) if trains else None
    job = Job(model, batches, trains, options)
    defaults = training_defaults(job, plan) if plan else {}
    settings = make_options(defaults | job.defaults | options | {"seed": seed})
    quantizer = start(job.source, settings)
    if not (options.get("weights_only") or options.get("like_torchao")):
        usual = CALIBRATION_SAMPLES_FOR_TRAINING if trains else CALIBRATION_SAMPLES
        calibrate(quantizer, job, calibration_samples or usual)
    if not plan:
        _native.quantizer_save(quantizer, os.fsencode(output))
        return Report(losses=[])
    trainer = _native.quantizer_train(quantizer, settings)
    return job.train(trainer, plan, default_rate(lr, RATES, options), on_step, output)
