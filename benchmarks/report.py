"""Time writing and opening the report of a long run, and `bitloc --help`.

Run it as `python -m benchmarks.report`, with Chromium on PATH. The run is made up, with every state in it.
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.tables import table
from bitloc.report.reports import write_report
from tests.runs import long_states, write_run

ZOOM = """async () => {
    const [start, end] = timelines.layout.xaxis.range;
    const drawn = new Promise(done => timelines.once("plotly_restyle", done));
    Plotly.relayout(timelines, {"xaxis.range": [start, (start + end) / 2]});
    await drawn;
    await new Promise(requestAnimationFrame);
}"""


def seconds(job, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times):.2f}"


def measure(browser, folder, scans, repeats):
    truth, pages = write_run(folder, long_states(scans)), [browser.new_page() for _ in range(repeats)]
    waiting = iter(pages)

    def show():
        page = next(waiting)
        page.goto((folder / "report.html").as_uri())
        page.wait_for_selector("body[data-drawn]", timeout=120_000)

    row = {"Scans": f"{scans:,}", "Write (s)": seconds(lambda: write_report(folder, truth), repeats)}
    row |= {"MB": f"{(folder / 'report.html').stat().st_size / 1e6:.1f}", "Open and draw (s)": seconds(show, repeats)}
    row["Zoom (s)"] = seconds(lambda: pages[-1].evaluate(ZOOM), repeats)
    for page in pages:
        page.close()
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        rows = [measure(browser, Path(scratch) / str(scans), scans, args.repeats) for scans in args.scans]
        browser.close()
    table("Reports, with a reference, in headless Chromium with no GPU (medians)", rows)

    def asked(words):
        command = [sys.executable, "-m", "bitloc", *words.split()]
        return seconds(lambda: subprocess.run(command, capture_output=True, check=True), 9)

    table(
        "Help", [{"Command": f"`bitloc {words}`", "Seconds": asked(words)} for words in ("--help", "localize --help")]
    )


if __name__ == "__main__":
    main()
