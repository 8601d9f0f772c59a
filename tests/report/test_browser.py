"""The page as a browser lays it out."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import flat

import undilute

pytestmark = pytest.mark.xdist_group("report")
KINDS = ["analysis", "calibration", "plan", "comparison"]
ALIKE = [f"a-very-long-experiment-name-{end}" for end in "bc"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="the browser test needs the extra dev")
    chromium = shutil.which("chromium") or pytest.skip("the browser test needs chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


def opened(browser, result, width=1_100):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.set_content(result.to_html())
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    return page


@pytest.fixture(scope="module")
def crowded():
    """Eight ways to segment, two variants that begin alike, and a metric with no lift."""
    rng = np.random.default_rng(0)
    variants = rng.choice(["control", *ALIKE], 3_000)
    table = {"v": variants, "y": rng.normal(10, 1, 3_000), "new": rng.random(3_000) * (variants != "control")}
    table |= {f"s{place}": rng.integers(0, 2, 3_000) for place in range(4)}
    metrics = {"y": {"mean": "y", "better": "lower"}, "new": {"mean": "new"}}
    return flat(table, metrics=metrics, analysis={"primary": "y", "segments": ["s0", "s1", "s2", "s3"]})


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_inert_and_fits_a_phone(browser, results, kind, hostile, tmp_path):
    results[kind].to_html(tmp_path / "report.html")
    requests, problems = [], []
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.on("request", lambda request: requests.append(request.url))
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda problem: problems.append(problem))
    page.goto((tmp_path / "report.html").as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(one => one.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.locator("script").count() == 0 < page.locator("svg").count()
    assert hostile[0] in page.inner_text("body")
    assert (requests, problems) == ([(tmp_path / "report.html").as_uri()], [])


@pytest.mark.parametrize("width", [390, 1_100])
@pytest.mark.parametrize("kind", KINDS)
def test_a_copied_table_keeps_each_cell_under_its_header(browser, results, kind, width):
    copy = "one => (getSelection().selectAllChildren(one), getSelection().toString())"
    for table in opened(browser, results[kind], width).locator("table").all():
        header, *rows = (line.split("\t") for line in table.evaluate(copy).strip().splitlines())
        assert all(header)
        assert {len(cells) for cells in rows} - {1} == {len(header)}


def test_every_chart_is_drawn_and_says_which_way_is_better(browser, crowded):
    charts = opened(browser, crowded).locator("figure").all_text_contents()
    of_segments = [text for text in charts if "= 1" in text]
    assert len(of_segments) == 8
    assert all("Effect on y" in text and "Left of 0 is better" in text for text in of_segments)


def test_a_column_of_lifts_holds_no_effect(browser, crowded):
    page = opened(browser, crowded)
    cells = page.locator("table").first.locator("td:nth-child(5)").all_inner_texts()
    assert [cell.endswith("%") or cell for cell in cells] == [True, "–"]
    assert "new: the effect is +0." in page.inner_text("body")


def test_keys_are_code_and_no_word_is_broken(browser):
    page = opened(
        browser,
        flat(
            {"v": ["control", "b"] * 9, "y": range(18)},
            metrics={name: {"mean": "y"} for name in ("revenue", "conversions")},
        ),
        680,
    )
    assert "`" not in page.inner_text(".verdict")
    assert page.inner_text(".verdict code") == "analysis.primary"
    lines = (
        "one => { const all = new Range(); all.selectNodeContents(one); return all.getClientRects().length }"
    )
    assert {one.evaluate(lines) for one in page.locator("th[scope=row]").all()} == {1}


def test_in_print_a_heading_stays_with_what_follows(browser, results):
    page = opened(browser, results["analysis"])
    page.emulate_media(media="print")
    style = "(all, key) => [...new Set(all.map(one => getComputedStyle(one)[key]))]"
    assert page.locator("h2, h3, thead, .group").evaluate_all(style, "breakAfter") == ["avoid"]
    assert page.locator(".table").evaluate_all(style, "overflowX") == ["visible"]
    assert page.locator(".charts").evaluate_all(style, "display") == ["block"]


def test_each_page_has_its_own_title_and_key_and_a_long_one_its_contents(browser, results):
    pages = [opened(browser, results[kind]) for kind in KINDS]
    assert (
        len({page.title() for page in pages})
        == len({page.inner_text("#key + p") for page in pages})
        == len(KINDS)
    )
    links = [link.get_attribute("href") for link in pages[0].locator("nav a").all()]
    assert len(links) > 4
    assert all(pages[0].locator(link).count() == 1 for link in links)


def test_pages_made_at_once_are_the_same(results):
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(undilute.Result.to_html, [results["comparison"]] * 8))) == 1
