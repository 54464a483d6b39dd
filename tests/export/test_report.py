"""The HTML report of a verification, in a browser."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

import underglass
from underglass.tests.export.helpers import PREVIEW_SIZE, TOLED
from underglass.tests.helpers import require_tool

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """The export of a panel whose name would run a script if the report did not escape it."""
    directory = tmp_path_factory.mktemp("report")
    panel = shutil.copytree(TOLED.directory, directory / "<img src=x onerror=alert(1)>")
    (result,) = underglass.export_tflite(
        panel, networks="preview", precisions="int8", size=PREVIEW_SIZE, output=directory
    )
    return result


@pytest.fixture(scope="module")
def report_url(result, tmp_path_factory):
    """The URL of a copy of the report, alone in its directory."""
    return shutil.copy(result.report, tmp_path_factory.mktemp("isolated") / "report.html").as_uri()


@pytest.fixture(scope="module")
def browser():
    executable_path = shutil.which("chromium")
    require_tool(executable_path, "chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable_path)


@pytest.fixture
def page(browser, report_url):
    page = browser.new_page()
    page.goto(report_url)
    return page


def test_report_loads_no_other_file_and_runs_no_script(browser, report_url):
    page = browser.new_page()
    events = []
    urls = []
    page.on("pageerror", lambda error: events.append(error))
    page.on("dialog", lambda dialog: events.append(dialog))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(report_url)
    assert events == []
    assert [url for url in urls if not url.startswith("data:")] == [report_url]


def test_report_shows_the_result(page, result):
    assert page.inner_text("h1") == result.path.name
    assert page.inner_text("#status") == "Passed"
    assert page.locator(".chart div").count() == len(result.layers) > 30
    assert max(result.layers, key=result.layers.get) in page.inner_text("#layers tr:nth-child(2)")
    assert page.inner_text("#targets").count("not checked") == 2
    assert f"{result.path.stat().st_size / 1e6:.2f} MB" in page.inner_text("#sizes")


def test_report_decodes_every_image(page):
    # The slider's two images, two error maps, and three views of each of the eight stress scenes.
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") == 2 + 2 + 3 * 8


def test_slider_switches_between_input_and_output(page):
    slider = page.locator(".slider")

    def measure_sharpness(click_x):
        slider.click(position={"x": click_x, "y": 40})
        luma = np.asarray(Image.open(io.BytesIO(slider.screenshot())).convert("L"), float)
        return np.abs(np.diff(luma[9:-9, 9:-9])).mean()

    output_sharpness = measure_sharpness(2)
    input_sharpness = measure_sharpness(slider.bounding_box()["width"] - 2)
    assert output_sharpness != pytest.approx(input_sharpness, rel=0.05)


def test_report_fits_a_phone_screen(page):
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
