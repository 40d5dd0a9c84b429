"""How near a quantized model's outputs are to the float model's."""

from typing import NamedTuple

import numpy as np

from accuracy_models import Kind

SURE, LIKELY = 0.7, 0.5  # scores of a detection
LEAST_IOU = 0.5


class Detection(NamedTuple):
    label: int
    score: float
    box: np.ndarray  # its centre and its size


def detections(logits: np.ndarray, boxes: np.ndarray) -> list[Detection]:
    """The likely ones in one picture. The last class stands for no object."""
    odds = np.exp(logits - logits.max(1, keepdims=True))
    scores = (odds / odds.sum(1, keepdims=True))[:, :-1]
    return [
        Detection(int(row.argmax()), float(row.max()), box)
        for row, box in zip(scores, boxes, strict=True)
        if row.max() > LIKELY
    ]


def iou(a: np.ndarray, b: np.ndarray) -> float:
    low = np.maximum(a[:2] - a[2:] / 2, b[:2] - b[2:] / 2)
    high = np.minimum(a[:2] + a[2:] / 2, b[:2] + b[2:] / 2)
    shared = np.maximum(high - low, 0).prod()
    return float(shared / (a[2:].prod() + b[2:].prod() - shared))


def match(wanted: list[Detection], offered: list[Detection]) -> list[float]:
    """The IoUs of pairs of one class, matched one to one, the closest first."""
    pairs = [
        (iou(a.box, b.box), row, column)
        for row, a in enumerate(wanted)
        for column, b in enumerate(offered)
        if a.label == b.label
    ]
    matched: list[tuple[float, int, int]] = []
    for overlap, row, column in sorted(pairs, reverse=True):
        if overlap >= LEAST_IOU and all(row != r and column != c for _, r, c in matched):
            matched.append((overlap, row, column))
    return [overlap for overlap, _, _ in matched]


def sure(found: list[Detection]) -> list[Detection]:
    return [detection for detection in found if detection.score > SURE]


def detector_scores(outputs: list[np.ndarray], expected: list[np.ndarray]) -> dict[str, float]:
    """Found: sure in float, and likely here. Added: sure here, and not even likely in float."""
    overlaps: list[float] = []
    wanted = added = 0
    for ours, exact in zip(map(detections, *outputs), map(detections, *expected), strict=True):
        wanted += len(sure(exact))
        overlaps += match(sure(exact), ours)
        added += len(sure(ours)) - len(match(sure(ours), exact))
    return {
        "boxes": len(overlaps),
        "found": len(overlaps) / max(wanted, 1),
        "mean_iou": sum(overlaps) / max(len(overlaps), 1),
        "added": added,
    }


def scores(
    kind: Kind, outputs: list[np.ndarray], expected: list[np.ndarray], labels: np.ndarray | None
) -> dict[str, float]:
    if kind == "detector":
        return detector_scores(outputs, expected)
    ours, exact = outputs[0].astype(np.float64), expected[0].astype(np.float64)
    if kind == "embedder":
        lengths = np.linalg.norm(ours, axis=1) * np.linalg.norm(exact, axis=1)
        return {"cosine": float(np.mean((ours * exact).sum(1) / lengths))}
    top = ours.argmax(1)
    return {
        "top1": float(np.mean(top == labels)),
        "agreement": float(np.mean(top == exact.argmax(1))),
    }
