"""The page in a real Chromium, with the network off."""

import json
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

import trainkit
from tests.reporting.support import rank_row, train_row, valid_row, write_run

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
SCRIPT = "<script>alert(1)</script>"
MARKUP = '<b>&amp;</b><a href="x">%{y}</a><br>'

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")


@contextmanager
def opened(path):
    """Fails if the page says anything in the console, opens a dialog or asks for anything but itself."""
    with sync_playwright() as playwright:
        # `offline` covers the page. This covers the browser's own look-ups.
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        page, complaints, requests = browser.new_page(offline=True), [], []
        page.set_default_timeout(120_000)
        for event in ("console", "pageerror"):
            page.on(event, lambda each: complaints.append(str(each)))
        page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.resolve().as_uri())
        page.wait_for_selector("body[data-drawn]")
        yield page
        assert complaints == [] and requests == [path.resolve().as_uri()]


def drawn_lines(page):
    """For each plot, how many of its lines have a length on the screen."""
    lines = "[...plot.querySelectorAll('.scatterlayer .js-line')]"
    count = f"{lines}.filter(line => line.getTotalLength() > 20).length"
    found = page.eval_on_selector_all(".plot", f"plots => plots.map(plot => [plot.id, {count}])")
    return {name.removeprefix("plot-"): number for name, number in found}


def hover_text(page, key):
    page.locator(f"#plot-{key}").scroll_into_view_if_needed()
    point = page.locator(f"#plot-{key} .scatterlayer .point").first.bounding_box()
    page.mouse.move(point["x"] + point["width"] / 2, point["y"] + point["height"] / 2)
    return page.wait_for_selector(f"#plot-{key} .hoverlayer .legend").text_content()


def test_a_trained_run_s_plots_draw_and_its_names_and_samples_stay_text(project):
    project.write_pairs("train", [(f"{SCRIPT} red", MARKUP)] * 20)
    corpus = {"path_src": "train.src", "path_tgt": "train.tgt", "valid_fraction": 0.1}
    project.train(
        "data=",
        f"data={json.dumps({SCRIPT: corpus})}",
        "training.valid_steps=2",
        "valid_metrics=[chrF]",
        "inference={max_length: 3, beam_size: 1}",
    )
    with opened(trainkit.report(project.run)) as page:
        keys = ("loss", "perplexity", "accuracy", "chrf", "learning_rate", "grad_norm", "tokens_per_second")
        assert drawn_lines(page) == dict.fromkeys(keys, 1)
        assert page.locator("#plot-perplexity .legendtext").all_text_contents() == [SCRIPT]
        assert SCRIPT in hover_text(page, "perplexity")
        assert {SCRIPT, f"{SCRIPT} red", MARKUP} <= set(page.locator("td").all_inner_texts())
        page.click("summary")
        assert SCRIPT in page.inner_text("pre")
        assert page.locator("script").count() == 3


def test_several_runs_lie_over_each_other_whatever_they_hold(tmp_path):
    name = "<img src=x onerror=alert(1)>"
    short = [train_row(1), train_row(2500, loss=None), train_row(5000), rank_row(5000, 0, SCRIPT)]
    short += [valid_row(step, corpus) for step in (1, 5000) for corpus in ("valid", MARKUP)]
    short += [{"event": "resume", "step": 2000, "reached": 2100, "time": "2000-01-01T00:00:00+00:00"}]
    runs = [
        write_run(tmp_path / "a", short, seed=SCRIPT),
        write_run(tmp_path / name, map(train_row, range(1, 5001)), seed=2),
        write_run(tmp_path / "diverged", [train_row(1, loss=None), valid_row(1, perplexity=None)], seed=2),
        write_run(tmp_path / "new", [], seed=2),
    ]
    with opened(trainkit.report(runs, tmp_path / "page.html")) as page:
        # A long curve is two lines: its extremes and its median.
        assert drawn_lines(page)["loss"] == 3 and drawn_lines(page)["perplexity"] == 2
        assert page.locator("#plot-loss .legendtext").all_text_contents()[:2] == ["a", name]
        assert f"a: {MARKUP}" in page.locator("#plot-perplexity .legendtext").all_text_contents()
        assert MARKUP in hover_text(page, "accuracy")
        assert page.locator("#plot-loss .shapelayer path").count() == 1
        assert page.locator("#differences td").all_inner_texts() == ["seed", SCRIPT, "2", "2", "2"]
        assert SCRIPT in page.locator("#run-1 td").all_inner_texts() and name in page.title()
        assert page.locator("img, b, .plot a[href]").count() == 0
