"""The page in headless Chromium."""

import json

import pytest

from tests.browser import chromium, find
from tests.reports.conftest import HOSTILE
from tests.support import run_command


@pytest.fixture(scope="module")
def page(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    run_command("report", *runs, "--output", folder / "report.html")
    with chromium(folder) as chrome:
        chrome.get((folder / "report.html").as_uri())
        yield chrome


def table(page, name):
    rows = ([cell.text for cell in find(row, "th, td")] for row in find(page, f"#{name} tbody tr"))
    return {first: rest for first, *rest in rows}


def chart(page, title):
    [found] = [figure for figure in find(page, "figure") if find(figure, "figcaption")[0].text.startswith(title)]
    return found


def test_it_stands_alone_and_users_text_stays_text(page, runs):
    assert page.get_log("browser") == []
    assert page.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not find(page, "img, script")
    assert HOSTILE in page.title
    assert [label.text for label in find(page, "#legend label")] == [run.name for run in runs]


def test_each_chart_draws_both_runs(page):
    for title in ("Loss", "mlm_accuracy", "Learning rate", "Gradient norm", "Throughput", "Padding", "Buckets"):
        for run in (".run-0", ".run-1"):
            assert max(max(part.rect["width"], part.rect["height"]) for part in find(chart(page, title), run)) > 2
    assert len(find(chart(page, "Loss"), ".run-0")) == 2  # The curve, and its restart.
    assert "layer.1" in chart(page, "By layer").text
    assert find(chart(page, "By layer"), "image")


def test_the_tables(page, runs):
    summary, differing = table(page, "summary"), table(page, "differing")
    assert (summary["State"], summary["Step"]) == (["finished", "not finished"], ["8 of 8", "6 of 8"])
    loss = json.loads((runs[0] / "eval.json").read_text())["loss"]
    assert float(summary["Held out: loss"][0]) == pytest.approx(loss, abs=1e-3)
    assert differing.keys() == {"--train", "--optimizer", "--learning-rate", "--batching", "--accumulate"}
    assert differing["--optimizer"] == ["lamb", "adamw"]
    assert differing["--train"][0].endswith(f"{HOSTILE}.txt")
    [[step, _, workers, changed]] = table(page, "restarts").values()
    assert (step, workers, changed) == ("4", "1", "--accumulate 2")


def test_a_run_can_be_hidden(page):
    def shown():
        return [find(chart(page, "Loss"), run)[0].is_displayed() for run in (".run-0", ".run-1")]

    find(page, "#show-1")[0].click()
    assert shown() == [True, False]
    find(page, "#show-1")[0].click()
    assert shown() == [True, True]


def test_a_narrow_window_needs_no_sideways_scrolling(page):
    page.set_window_size(500, 900)
    assert page.execute_script("return document.documentElement.scrollWidth <= innerWidth")
    page.set_window_size(1300, 900)
