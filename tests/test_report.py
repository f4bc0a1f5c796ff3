"""Reports, as a browser with no network shows them."""

import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import bitloc
from bitloc import BitlocError, BitlocWarning
from bitloc.cli.main import main
from bitloc.geometry.poses import make_pose
from bitloc.report.html.run_page import run_page
from bitloc.report.html.site_page import site_page
from bitloc.report.outlook import outlook
from bitloc.report.plan import Plan
from bitloc.report.reports import add_site_report, write_report
from bitloc.report.run_files import About, Run
from bitloc.simulation import SpinningSensor, simulate
from tests.runs import LOST, long_states, write_run
from tests.tools import program

MIXED = np.repeat(["searching", "tracking", "degraded", "coasting", "tracking"], [3, 30, 20, 4, 20])


@pytest.fixture(scope="module")
def opened():
    chromium = program("chromium", "chromium-browser", "google-chrome")

    @contextmanager
    def show(path):
        page, faults = browser.new_page(viewport={"width": 1200, "height": 2000}, offline=True), []
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda asked: asked.url.startswith(("http", "ws")) and faults.append(asked.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]")
        yield page
        assert not faults
        page.close()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield show
        browser.close()


def traces(page, plot="map"):
    """The samples or, for a line, the x of what is drawn, by name."""
    found = {}
    for name, drawn in page.evaluate(
        "id => document.getElementById(id).data.map(t => [t.name, t.customdata ?? t.x])", plot
    ):
        found.setdefault(name, []).extend(drawn)
    return found


def centre_of(page, plot, sample):
    return page.evaluate(
        """([id, sample]) => {
            const point = [...document.querySelectorAll(`#${id} .point`)].find(each => each.__data__.data === sample);
            const box = point.getBoundingClientRect();
            return [box.x + box.width / 2, box.y + box.height / 2];
        }""",
        [plot, sample],
    )


def hovered(page, plot, sample):
    page.mouse.move(*centre_of(page, plot, int(sample)))
    page.wait_for_function("n => !tip.hidden && tip.textContent.split(':')[0].endsWith(` ${n}`)", arg=int(sample))
    return page.inner_text("#tip")


def test_a_real_run_shows_its_verdict_and_lies_on_its_map(town, tmp_path, opened):
    truth = town / "query/poses.tum"
    assert (
        main(["localize", str(town / "site"), str(town / "query"), "-o", str(tmp_path), "--reference", str(truth)]) == 0
    )
    with opened(tmp_path / "report.html") as page:
        assert "right" in page.inner_text("h1") and page.get_attribute("header", "class") == "good"
        assert page.locator("#map image").count() == 1
        assert all(name in page.text_content("#timelines") for name in ("Error (m)", "Uncertainty (m)", "Latency (ms)"))
        sample = traces(page)["tracking"][9]
        error = np.linalg.norm((Run(tmp_path).poses - bitloc.read_trajectory(truth).poses)[sample, :3, 3])
        shown = hovered(page, "map", sample)
        assert float(shown.partition("Error: ")[2].split()[0]) == pytest.approx(error, abs=1e-3)
        ring = page.locator("#ring").bounding_box()
        assert (ring["x"] + 11, ring["y"] + 11) == pytest.approx(centre_of(page, "map", sample), abs=2)


def test_hovering_says_why_and_names_stay_text(tmp_path, opened):
    name = "</script><img src=x onerror=alert(1)> $data & <b>é"
    folder = tmp_path / "<i>run"
    write_run(folder, MIXED, about=About(drive=name, topic="/<u>points"))
    table = folder / "scans.csv"
    table.write_text(table.read_text().replace(LOST, f"{LOST} </script><b>!"))
    with opened(write_report(folder)) as page:
        assert all(words in page.inner_text("#subject") for words in (name, "<i>run", "/<u>points"))
        assert f"{LOST} </script><b>!"[1:] in hovered(page, "timelines", 0)
        assert not page.locator("img, b, i, u").count() and "Error (m)" not in page.text_content("#timelines")
        assert "sliding along (1.0, 0.0, 0.0); turning about (0.0, 0.0, 1.0)" in hovered(page, "map", 45)
        assert "Not checked against the map" in hovered(page, "map", 55)
        drawn = traces(page)
        assert all(drawn[key] for key in ("weak: sliding", "weak: turning or height", "3σ ellipse, to scale"))
        stroke = np.array(drawn["3σ ellipse, to scale"], float).reshape(-1, 34)[:, :33]
        assert np.ptp(stroke, axis=1).max() == pytest.approx(2 * 3 * 2.0, rel=0.01)


def test_a_hundred_thousand_scans_are_thinned_without_losing_one_wrong_pose(tmp_path, opened):
    errors = np.zeros(100_000)
    errors[52_600] = 5.0
    truth = write_run(tmp_path, long_states(len(errors)), errors)
    with opened(write_report(tmp_path, truth)) as page:
        assert page.inner_text("h1") == "Do not trust this run: 1 pose went wrong."
        assert page.locator(".point").count() < 12_000 and (tmp_path / "report.html").stat().st_size < 25e6
        assert traces(page)["wrong"] == [52_600] == traces(page, "timelines")["wrong"][:1]
        page.evaluate("() => { Plotly.relayout('timelines', {'xaxis.range': [5259.95, 5270.05]}); }")
        page.wait_for_function("() => timelines.data.every(trace => trace.x.every(x => x > 5259 && x < 5271))")
        assert {n for drawn in traces(page, "timelines").values() for n in drawn} == set(range(52_600, 52_701))


def test_a_run_with_no_pose_or_one_scan_still_draws(tmp_path, opened):
    write_run(tmp_path, ["searching"])
    with opened(write_report(tmp_path)) as page:
        assert page.inner_text("h1") == "No scan got a pose." and LOST in page.inner_text("header")


def test_drift_that_was_declared_is_not_called_wrong(tmp_path):
    truth = write_run(tmp_path, MIXED, np.where(MIXED == "degraded", 3.0, 0))
    assert run_page(Run(tmp_path), truth).verdict == "Most scans were right: 54 of 77."
    truth = write_run(tmp_path, MIXED, np.where(MIXED == "degraded", 7.0, 0))
    assert "20 poses went wrong" in run_page(Run(tmp_path), truth).verdict


def test_a_site_foresees_its_tunnel_as_a_run_then_meets_it(tmp_path, opened):
    sensor = SpinningSensor(32, 450)
    mapping = simulate("underpass", 3, length=100, spacing=2.0, sensor=sensor)
    site = bitloc.build(mapping, mapping.trajectory, tmp_path / "site", preset="none")
    add_site_report(site, tmp_path / "site")
    later = simulate("underpass", 3, day=1, length=100, spacing=2.0, sensor=sensor)
    bitloc.localize(site, later, tmp_path / "run", initial_pose=later.trajectory.poses[0])
    seen, run = outlook(site), Run(tmp_path / "run")
    nearest = np.linalg.norm(seen.positions[:, None] - later.trajectory.poses[:, :3, 3], axis=2).argmin(axis=1)
    foreseen, met = np.array([bool(weak) for weak in seen.weak]), run.states[nearest] == 1
    assert 0.15 < met.mean() < 0.7 and (foreseen == met).mean() > 0.8
    with opened(tmp_path / "site/report.html") as page:
        drawn = traces(page)
        assert "Degenerate" in page.inner_text("header") and drawn["distinct"] and drawn["weak: sliding"]
        assert "sliding along (1.0, " in hovered(page, "map", drawn["degenerate"][len(drawn["degenerate"]) // 2])


def test_a_town_is_distinct_until_it_has_twins(site):
    assert (site_page(site, "town").group == 0).mean() > 0.9
    known = site.finder.calibration
    fits = np.where(np.arange(len(known.poses)) < 40, 0.9 * known.usual_fit, 0.0)
    page = site_page(replace(site, finder=replace(site.finder, calibration=replace(known, impostor_fits=fits))), "town")
    assert page.grade == "fair" and (page.group[:40] == 1).mean() > 0.9 and np.isnan(page.twins[40:]).all()


@pytest.mark.parametrize(("up", "axes"), [((0, 0, 1), (0, 1)), ((0, 0, -1), (1, 0)), ((0, -1, 0), (0, 2))])
def test_a_plan_is_seen_from_above_and_puts_a_post_where_it_stands(tmp_path, up, axes):
    points = make_pose(np.eye(3), (5e5, 5.4e6, 300))[:3, 3] + np.array([[0, 0, 0], [40, 30, 20], [10, 5, 15.0]])
    Plan.of_points([(points, np.array([False, False, True]))], np.array(up), 1.0).save(tmp_path)
    plan, shades = Plan.load(tmp_path), np.array(Image.open(tmp_path / "map.png"))
    row, column = np.unravel_index(shades.argmin(), shades.shape)
    assert plan.axes == axes and np.cross(*np.eye(3)[list(axes)]) @ up == 1
    assert np.allclose((plan.corners[0, 0] + column, plan.corners[1, 1] - row - 1), points[2, list(axes)], rtol=0)


def test_a_users_own_files_are_never_replaced(town, site, tmp_path):
    folder = shutil.copytree(town / "site", tmp_path / "site")
    (folder / "report.html").write_text("mine")
    with pytest.warns(BitlocWarning, match="left alone"):
        add_site_report(site, folder)
    with pytest.raises(BitlocError, match="left alone"):
        write_report(folder)
    write_run(tmp_path / "run", MIXED)
    (tmp_path / "run/map.png").write_text("mine")
    bitloc.localize(site, town / "query", tmp_path / "run", independent=True)
    assert (folder / "report.html").read_text() == (tmp_path / "run/map.png").read_text() == "mine"
    assert (tmp_path / "run/report.html").exists()


@pytest.mark.parametrize("late", [0.0, 1e6])
def test_a_reference_goes_into_the_runs_one_report_if_it_fits(town, site, tmp_path, recwarn, late):
    truth = bitloc.read_trajectory(town / "query/poses.tum")
    bitloc.localize(
        site, town / "query", tmp_path, independent=True, reference=replace(truth, stamps=truth.stamps + late)
    )
    warned = any("reference does not fit" in str(warning.message) for warning in recwarn)
    assert warned == bool(late) == ("Against the reference" not in (tmp_path / "report.html").read_text("utf-8"))


def test_a_damaged_run_is_named(tmp_path):
    write_run(tmp_path, MIXED)
    table, text = tmp_path / "scans.csv", (tmp_path / "scans.csv").read_text()
    for damaged in (
        text[:-200],
        text.replace("rotation", ""),
        text.replace("tracking", "fine"),
        text.replace("qw", "w"),
    ):
        table.write_text(damaged)
        with pytest.raises(BitlocError, match="not as bitloc wrote it"):
            write_report(tmp_path)
