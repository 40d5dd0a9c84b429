"""ResNet-50 from the command line: the time to a picture's first result, and peak memory, for taper
with an empty and a filled cache, and for a new Python process that runs the same file in eager."""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cases import prepare
from common import (
    TAPER,
    RunError,
    Table,
    make_parser,
    peak_bytes,
    print_report,
    run,
    save_results,
    seconds_of,
)

# It imports no more than it needs, and prepares the picture as --preprocess imagenet does.
EAGER = """
import sys, numpy, torch
from PIL import Image, ImageOps
model, picture, threads = sys.argv[1:]
torch.set_num_threads(int(threads))
pixels = numpy.array(ImageOps.fit(Image.open(picture).convert("RGB"), (256, 256)))[16:-16, 16:-16]
x = torch.from_numpy(pixels) / 255
x = (x - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
with torch.no_grad():
    print(torch.export.load(model).module()(x.permute(2, 0, 1)[None]).topk(5))
"""


def make_picture(path: Path) -> Path:
    """Smooth noise of a photograph's usual size."""
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    Image.fromarray(noise).resize((640, 480)).save(path)
    return path


def report(record: dict[str, Any]) -> list[Table | str]:
    titles = {
        "eager": "Python and eager PyTorch",
        "cold": "taper, empty cache",
        "warm": "taper, filled cache",
        "direct": "The same with `--no-winograd`",
    }
    rows = [["ResNet-50", "Median s", "Peak MB", "Peak over the weights"]]
    for name, seconds in record["median_s"].items():
        peak = record["peak_bytes"].get(name)
        memory = [f"{peak / 1e6:.0f}", f"{peak / record['weight_bytes']:.2f}"] if peak else ["", ""]
        rows.append([titles[name], f"{seconds:.2f}", *memory])
    return [rows]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--picture", type=Path, help="default: a made-up JPEG of 640x480")
    options = parser.parse_args()

    folder = prepare("resnet50", 1)
    model = folder / "model.pt2"
    picture = options.picture or make_picture(folder / "picture.jpg")
    taper: tuple[object, ...] = (
        TAPER,
        "run",
        model,
        picture,
        "--top",
        5,
        "--threads",
        options.threads,
    )
    taper += ("--preprocess", "imagenet")
    eager = (sys.executable, "-c", EAGER, model, picture, options.threads)

    # These first runs also fill taper's cache, and put every file in the page cache.
    direct = (*taper, "--no-winograd")
    run(*taper)
    run(*direct)
    peaks = {"warm": peak_bytes(*taper), "direct": peak_bytes(*direct), "eager": peak_bytes(*eager)}
    rounds: dict[str, list[float]] = {"eager": [], "cold": [], "warm": [], "direct": []}
    for _ in range(options.rounds):
        rounds["eager"].append(seconds_of(*eager))
        with tempfile.TemporaryDirectory(dir=folder) as empty:
            rounds["cold"].append(seconds_of(*taper, cache=Path(empty)))
        rounds["warm"].append(seconds_of(*taper))
        rounds["direct"].append(seconds_of(*direct))

    weight_bytes = sum(tensor.nbytes for tensor in torch.export.load(model).state_dict.values())
    medians = {name: statistics.median(times) for name, times in rounds.items()}
    record: dict[str, Any] = {"median_s": medians, "rounds_s": rounds, "peak_bytes": peaks}
    record |= {"weight_bytes": weight_bytes, "versions": {"torch": torch.__version__}}
    print_report(report(record))
    save_results(options, "startup", record)


if __name__ == "__main__":
    try:
        main()
    except RunError as error:
        sys.exit(str(error))
