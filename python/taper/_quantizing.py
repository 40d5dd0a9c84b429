"""Quantization: calibration, and then training if it is asked for."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any, Literal

from taper import _native
from taper._data import Batch, Data, Table, require_counts
from taper._errors import Error, note
from taper._sources import TRAINING_OPTIONS, Path, Source, make_options, refuse_options
from taper._training import Job, Plan, Report, check_request, default_rate

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

# These defaults are the command's, and a test holds the two to the same results.
CALIBRATION_SAMPLES, CALIBRATION_SAMPLES_FOR_TRAINING = 1024, 256
HELD_OUT_SHARE, LEAST_HELD_OUT, MOST_JUDGED = 4, 32, 1024
RATES = {"adamw": 1e-4, "sgd": 1e-3}

MOST_JUDGED_BYTES = 128 << 20  # since the library keeps a copy
LOSS_OPTIONS = ("loss", "label_smoothing", "ignore_index")  # which judge the model too


def start(source: Source, settings: _native.OptionsHandle) -> _native.QuantizerHandle:
    quantizer = _native.quantizer_create(source.handle, settings)
    for text in _native.quantizer_notes(quantizer):
        note(text)
    return quantizer


def first_samples(batches: Iterator[Batch], samples: int) -> Iterator[Batch]:
    """The batches that hold so many, and no more is read."""
    while samples > 0 and (batch := next(batches, None)):
        samples -= batch.rows
        yield batch


def samples_to_observe(job: Job, trains: bool, streams: bool) -> int:
    total = job.data.length() * job.first.rows  # a little over, if the last batch is short
    if streams and total:  # whose state may grow to the end
        return total
    usual = CALIBRATION_SAMPLES_FOR_TRAINING if trains else CALIBRATION_SAMPLES
    total = job.data.batches.samples if isinstance(job.data.batches, Table) else total
    spare, rows = total // HELD_OUT_SHARE, job.first.rows
    return min(usual, (total - spare) // rows * rows or usual) if spare >= LEAST_HELD_OUT else usual


def observe(quantizer: _native.QuantizerHandle, job: Job, batch: Batch) -> None:
    """Copies fill up a short batch that a dynamic export refuses, as one with a squeeze() does."""
    try:
        _native.quantizer_calibrate(quantizer, job.inputs_of(batch))
    except Error:
        if not 0 < batch.rows < job.first.rows:
            raise
        rows = [min(row, batch.rows - 1) for row in range(job.first.rows)]
        filled = [x[rows] if x.shape[:1] == (batch.rows,) else x for x in batch.inputs]
        _native.quantizer_calibrate(quantizer, job.inputs_of(Batch(filled, None)))


def calibrate(
    quantizer: _native.QuantizerHandle, job: Job, samples: int, reads_on: bool, streams: bool
) -> list[Batch]:
    """Returns the batches to judge by: the next ones if there are enough, or else all."""
    sample_bytes = sum(array.nbytes for array in job.first.inputs) // max(job.first.rows, 1)
    most = min(MOST_JUDGED, max(LEAST_HELD_OUT, MOST_JUDGED_BYTES // max(sample_bytes, 1)))
    batches, observed, room = map(job.unpack, job.data), [], most
    for batch in first_samples(batches, samples):
        observe(quantizer, job, batch)
        if room > 0 or streams:
            observed.append(batch)
            room -= batch.rows
    rest = list(first_samples(batches, most)) if reads_on else []
    is_enough = sum(batch.rows for batch in rest) >= LEAST_HELD_OUT and not streams
    return rest if is_enough else observed + rest


def validate(quantizer: _native.QuantizerHandle, job: Job, batches: list[Batch]) -> None:
    """Labels that do not fit the model are left out, as calibration needs none."""
    has_labels = job.first.labels is not None
    for batch in batches:
        try:
            tensors = job.tensors_of(batch) if has_labels else job.inputs_of(batch)
            _native.quantizer_validate(quantizer, tensors, has_labels)
        except Error as error:
            if has_labels and batch is batches[0]:
                note(f"accuracy is not measured: {error}")
                has_labels = False
                _native.quantizer_validate(quantizer, job.inputs_of(batch), False)
            elif batch is batches[-1] and batch.rows < batches[0].rows:
                note(f"the last batch, of {batch.rows}, is not judged by: {error}")
            else:
                raise


def judging_defaults(job: Job, options: Mapping[str, object]) -> None:
    """Settles the loss of labels that serve only to judge by."""
    if job.first.labels is not None and "loss" not in options:
        with suppress(Error):  # the library has its say when it sees them
            job.choose_loss()


def set_aside(checkpoint: str) -> None:
    """An earlier run's gets a name that is free."""
    if os.path.exists(checkpoint):
        names = (f"{checkpoint}.old{number if number > 1 else ''}" for number in count(1))
        os.rename(checkpoint, next(name for name in names if not os.path.exists(name)))


def save_trained(
    trainer: _native.TrainerHandle, job: Job, output: Path, checkpoint: str, is_resumed: bool
) -> None:
    try:
        _native.trainer_save(trainer, os.fsencode(output))
    except Error as error:
        try:
            if not is_resumed:
                set_aside(checkpoint)
                _native.trainer_checkpoint(trainer, os.fsencode(checkpoint))
        except (Error, OSError):
            raise error from None
        advice = f"{checkpoint} holds what was trained, and resume=True takes it from there"
        raise type(error)(f"{error}\n{advice}") from None
    job.tell(*_native.trainer_notes(trainer))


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
    resume: bool = False,
    on_step: Callable[[int, float], object] | None = None,
    **options: object,
) -> Report:
    """Writes the model in 8 bits to `output`, a .pt2 file. It calibrates on the start of `data`,
    which needs no labels. Given `epochs` or `steps`, it then trains with quantization simulated.

    A model that is past `max_drop` or `min_snr` on the samples that follow raises Error, unless
    `check=False`. What was trained is then in a checkpoint, which `resume=True` takes in place of
    training again.

    `data` and `on_step` are as for `train`; a path or an ExportedProgram needs no data for
    `weights_only=True`. The other keywords mean what the flags of `taper quantize` do.
    """
    options = check_request(output, options)
    require_counts(calibration_samples=calibration_samples)
    trains = epochs is not None or steps is not None
    if not trains:
        given = options | {"lr": lr, "warmup": warmup or None, "resume": resume or None}
        names = [name for name in TRAINING_OPTIONS if name not in LOSS_OPTIONS]
        refuse_options(given, ("lr", "warmup", "resume", *names), "training: give epochs or steps")
    if os.fspath(output).endswith(".safetensors"):
        raise ValueError("a quantized model is a new program, so the output must be a .pt2 file")
    if data is None and options.get("weights_only") and not trains:
        _native.quantizer_save(
            start(Source(model, options), make_options(options)), os.fsencode(output)
        )
        return Report(losses=[])

    batches = Data(data, batch, shuffle, seed)
    plan = Plan(batches, epochs, steps, schedule, warmup) if trains else None
    job = Job(model, batches, trains, options)
    if not trains:
        judging_defaults(job, options)
    defaults = training_defaults(job, plan) if plan else {}
    settings = make_options(defaults | job.defaults | options | {"seed": seed})
    quantizer = start(job.source, settings)
    checks = options.get("check", True) not in (False, "false")
    streams = job.source.carries_state and options.get("state") != "reset"
    samples = calibration_samples or samples_to_observe(job, trains, streams)
    if options.get("weights_only") or options.get("like_torchao"):
        samples = 0
    # What training needs of an iterator is not taken from it: the trainer's own batches serve.
    if samples or not trains:
        reads_on = checks and (batches.repeats or not trains)
        judged = calibrate(quantizer, job, samples, reads_on, streams)
        validate(quantizer, job, judged if reads_on else [])
    if not plan:
        _native.quantizer_save(quantizer, os.fsencode(output))
        return Report(losses=[])
    trainer = _native.quantizer_train(quantizer, settings)
    checkpoint = f"{os.fspath(output)}.checkpoint"
    if resume:
        _native.trainer_resume(trainer, os.fsencode(checkpoint))
        report = Report(losses=[])
    else:
        report = job.train(trainer, plan, default_rate(lr, RATES, options), on_step)
    save_trained(trainer, job, output, checkpoint, resume)
    if resume:
        os.unlink(checkpoint)
    return report
