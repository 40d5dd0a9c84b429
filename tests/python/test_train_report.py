"""The page of `taper train --report`."""

import collections
import html.parser

import numpy as np
import pytest

from helpers import taper
from objectives import step_losses
from training import assert_says, export_perceptron, read_log, save_samples, train


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts, self.curves = collections.Counter(), set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags[tag] += 1
        self.attributes |= {name for name, _ in attributes}
        if tag == "polyline":
            points = dict(attributes)["points"].split()
            self.curves.append(np.array([point.split(",") for point in points], float))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export_perceptron(tmp_path_factory.mktemp("model"))


@pytest.fixture
def job(model, tmp_path):
    """Trains, and returns the page, the log's path and the text."""

    def run(*flags):
        page, log = tmp_path / "report.html", tmp_path / "log.jsonl"
        flags += "--batch", 8, "--lr", 0.02, "--report", page, "--log", log
        result = train(model, save_samples(tmp_path / "data.npz"), tmp_path / "out.pt2", *flags)
        return Page(page), log, result.stdout

    return run


def assert_draws(points, steps, losses):
    """Steps go to the right and losses upwards, each on one scale, to a tenth of a unit."""
    for places, values, sign in ((points[:, 0], steps, 1), (points[:, 1], losses, -1)):
        slope, offset = np.polyfit(values, places, 1)
        assert sign * slope * np.ptp(values) > 20
        assert places == pytest.approx(slope * np.array(values) + offset, abs=0.1)


def test_the_page_has_both_curves_and_the_text(job, tmp_path):
    page, log, text = job("--epochs", 4, "--val", save_samples(tmp_path / "val.npz", seed=1))
    assert [len(curve) for curve in page.curves] == [12, 4] and text in page.texts
    lines = [line for key in ("loss", "val_loss") for line in read_log(log) if key in line]
    losses = [line.get("loss", line.get("val_loss")) for line in lines]
    assert_draws(np.concatenate(page.curves), [line["step"] for line in lines], losses)
    assert {"Training", "Validation", f"Step 12: {losses[-1]:.4g}"} <= set(page.texts)


def test_a_long_runs_curve_is_of_means(job):
    page, log, _ = job("--steps", 1200)
    (curve,) = page.curves
    assert_draws(curve, range(3, 1201, 3), np.reshape(step_losses(log), (400, 3)).mean(1))
    assert "Validation" not in page.texts


def test_one_step_is_a_point_within_the_chart(job):
    ((point,),) = job("--steps", 1)[0].curves
    assert 0 < point[0] < 1080 and 0 < point[1] < 270


def test_names_stay_text(model, tmp_path):
    name, page = "<script>alert('a&amp;b')<!--\"", tmp_path / "report.html"
    source, output = tmp_path / f"{name}.pt2", tmp_path / "<img src=x>.pt2"
    source.write_bytes(model.read_bytes())
    train(source, save_samples(tmp_path / "<b>.npz"), output, "--report", page, "--profile")
    page = Page(page)
    assert not page.tags.keys() & {"script", "img", "link", "b"} and len(page.curves) == 1
    assert not page.attributes & {"src", "href"} and "url(" not in "".join(page.texts)
    assert page.texts.count(f"{name}.pt2, trained") == 2
    assert sum(str(output) in text for text in page.texts) == 2


def test_a_page_that_cannot_be_written_is_refused_before_training(model, tmp_path):
    data, output = save_samples(tmp_path / "data.npz"), tmp_path / "out.pt2"
    for page in (tmp_path / "absent" / "report.html", data):
        result = taper("train", model, "--data", data, "-o", output, "--report", page, status=None)
        assert_says(result, page.name)
        assert result.returncode and not output.exists()
