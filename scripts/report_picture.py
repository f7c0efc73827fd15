"""Remakes docs/report.png, from three runs of the quickstart that differ in their learning rate.

python scripts/report_picture.py [FOLDER]

It needs the `dev` extra, and Chromium on PATH. Runs that are in FOLDER already are not trained again.
"""

import io
import shutil
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import trainkit

PICTURE = Path(__file__).resolve().parent.parent / "docs" / "report.png"
RATES = (0.001, 0.003, 0.01)


def train_runs(folder: Path) -> list[Path]:
    recipe = trainkit.init("quickstart", folder, force=True)
    runs = [folder / f"rate-{rate}" for rate in RATES]
    for run, rate in zip(runs, RATES, strict=True):
        keys = ["report_every=4", f"training={{learning_rate: {rate}, train_steps: 320, valid_steps: 40}}"]
        trainkit.train(recipe, [*keys, f"training.model_path={run}"])
    return runs


def photograph(report: Path) -> bytes:
    """The page down to the recipes' differences. What follows would name this machine's paths."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 1600})
        page.goto(report.as_uri())
        page.wait_for_selector("body[data-drawn]")
        last = page.locator("#differences").bounding_box()
        return page.screenshot(
            clip={"x": 0, "y": 0, "width": 1280, "height": last["y"] + last["height"] + 20}
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch).resolve()
        report = trainkit.report(train_runs(folder), folder / "report.html", force=True)
        picture = Image.open(io.BytesIO(photograph(report))).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
