"""The tables that accuracy.py prints, and the targets that it holds taper to."""

from collections.abc import Iterator
from typing import Any

from accuracy_models import SUBJECTS
from common import Table, print_table

Row = dict[str, Any]  # one contestant's figures, or its failure
Rows = dict[str, Row]  # by contestant: float, taper, then the peers

# Each is a key of a row, its heading, and its format.
SCORE_COLUMNS = {
    "classifier": [("top1", "Top-1", "{:.1%}"), ("agreement", "Agreement", "{:.1%}")],
    "embedder": [("cosine", "Cosine", "{:.4f}")],
    "detector": [
        ("boxes", "Boxes found", "{}"),
        ("found", "Share", "{:.1%}"),
        ("mean_iou", "Mean IoU", "{:.3f}"),
        ("added", "Added", "{}"),
    ],
}
COST_COLUMNS = [
    ("file_share", "File", "{:.3f}"),
    ("median_ms", "ms", "{:.2f}"),
    ("speed", "Speed", "{:.2f}x"),
    ("integer_work", "In integers", "{:.0%}"),
    ("quantize_seconds", "Quantized in", "{:.0f} s"),
    ("quantize_gb", "Peak memory", "{:.2f} GB"),
]
SUMMARY_SCORES = {
    "classifier": "{top1:.1%} ({agreement:.1%})",
    "embedder": "{cosine:.4f}",
    "detector": "{found:.1%} ({mean_iou:.2f})",
}
TARGET_WORDS = {
    "top1": "the top-1",
    "agreement": "the agreement",
    "cosine": "the cosine",
    "found": "the share of boxes found",
    "file_share": "the file's share of the float one",
    "quantize_seconds": "the time to quantize, in seconds,",
    "quantize_gb": "the memory to quantize, in GB,",
}

# By the weights' bits: the points of top-1 that may be lost, the least agreement, the largest file.
CLASSIFIER_TARGETS = {8: (1, 0.93, 0.36), 4: (2, 0.90, 0.17)}
LEAST_COSINE, LARGEST_EMBEDDER = 0.997, 0.28
LEAST_FOUND = 0.95
MOST_SECONDS, MOST_GB = 60, 2  # to quantize ResNet-18


def print_tables(results: dict[str, Rows]) -> None:
    for kind, score_columns in SCORE_COLUMNS.items():
        columns = score_columns + COST_COLUMNS
        table = [["Model", "By", *(heading for _, heading, _ in columns)]]
        for name in (name for name in results if SUBJECTS[name].kind == kind):
            for who, row in results[name].items():
                blank = "failed" if "failure" in row else ""
                cells = [form.format(row[key]) if key in row else "" for key, _, form in columns]
                title = SUBJECTS[name].title if who == "float" else ""
                table.append([title, who, cells[0] or blank, *cells[1:]])
        if len(table) > 1:
            print_table(table)
    print("File: over the float file of the same format. Speed: over taper's float run, batch 1.")
    for name, rows in results.items():
        for who, row in rows.items():
            if "failure" in row:
                print(f"{SUBJECTS[name].title}, {who} failed: {row['failure']}")


def score_cell(kind: str, row: Row) -> str:
    if "failure" in row:
        return "failed"
    return SUMMARY_SCORES[kind].format(**row) if row else ""


def report(record: dict[str, Any]) -> list[Table | str]:
    """The manual's summary, with a row for each model."""
    models = {name: record["models"][name] for name in SUBJECTS if name in record["models"]}
    tools = sorted({who for rows in models.values() for who in rows} - {"float", "taper"})
    timed = [who for who in tools if any("median_ms" in r.get(who, {}) for r in models.values())]
    costs = [column for column in COST_COLUMNS if column[0] not in ("median_ms", "speed")]
    scores = [["Accuracy", "Float", "taper", *tools]]
    times = [["Median ms", "taper, float", "taper", *timed]]
    prices = [["taper's result", *(heading for _, heading, _ in costs)]]

    def cell(row: Row, key: str, form: str) -> str:
        return form.format(row[key]) if key in row else ""

    for name, rows in models.items():
        title, kind = SUBJECTS[name].title, SUBJECTS[name].kind
        judged = [rows.get(who, {}) for who in ("float", "taper", *tools)]
        clocked = [rows.get(who, {}) for who in ("float", "taper", *timed)]
        scores.append([title, *(score_cell(kind, row) for row in judged)])
        times.append([title, *(cell(row, "median_ms", "{:.2f}") for row in clocked)])
        prices.append([title, *(cell(rows["taper"], key, form) for key, _, form in costs)])
    missed = "\n".join(f"- {miss}." for miss in record["missed"])
    for key, words in TARGET_WORDS.items():
        missed = missed.replace(f": {key} is", f": {words} is")
    verdict = f"**These targets are missed:**\n\n{missed}" if missed else "Every target is met."
    return [scores, times, prices, verdict]


def better_peers(rows: Rows) -> Iterator[str]:
    """Agreement stands for accuracy: on so few pictures, a difference in top-1 is mostly chance."""

    def describe(row: Row) -> str:
        return "agreement {agreement:.1%}, top-1 {top1:.1%}, {median_ms:.2f} ms".format(**row)

    ours = rows["taper"]
    for who, row in rows.items():
        is_faster = who != "float" and "median_ms" in row and row["median_ms"] < ours["median_ms"]
        if is_faster and row["agreement"] > ours["agreement"]:
            yield f"{who} is better in both ({describe(row)}; taper: {describe(ours)})"


def missed_targets(name: str, rows: Rows) -> Iterator[str]:
    subject, ours = SUBJECTS[name], rows["taper"]
    if failed := [who for who in ("float", "taper") if "failure" in rows[who]]:
        yield f"{' and '.join(failed)} failed"
        return
    least: dict[str, float] = {}
    most: dict[str, float] = {}
    if subject.kind == "classifier":
        points, least["agreement"], most["file_share"] = CLASSIFIER_TARGETS[subject.weight_bits]
        least["top1"] = round(rows["float"]["top1"] - points / 100, 9)
        if subject.weight_bits == 8:
            yield from better_peers(rows)
    elif subject.kind == "embedder":
        least["cosine"], most["file_share"] = LEAST_COSINE, LARGEST_EMBEDDER
    else:
        least["found"] = LEAST_FOUND
    if name.startswith("resnet18"):
        most |= {"quantize_seconds": MOST_SECONDS, "quantize_gb": MOST_GB}
    for key, bound in least.items():
        if not ours[key] >= bound:
            yield f"{key} is {ours[key]:.4g}, under {bound:.4g}"
    for key, bound in most.items():
        if not ours[key] <= bound:
            yield f"{key} is {ours[key]:.4g}, over {bound:.4g}"
