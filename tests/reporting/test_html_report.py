"""The HTML reports and the notebook viewer, in a real browser with no network."""

import dataclasses
import os
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from selenium import webdriver
from selenium.webdriver.support.select import Select

import pcjax
from pcjax.data.coordinate_frame import Frame
from tests.support import toys
from tests.support.evaluation_toys import (
  CLOUDS,
  make_mean_model,
  make_width_model,
  perturb_two_points,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compile")]
MARKUP = "</script><img src=x onerror=\"document.title='ran'\">{{7*7}}&amp;"
COUNT_WARM_PIXELS = """
const { width, height } = arguments[0];
const { data } = arguments[0].getContext("2d").getImageData(0, 0, width, height);
let [painted, warm] = [0, 0];
for (let i = 0; i < data.length; i += 4) {
  painted += data[i + 3] > 0;
  warm += data[i + 3] > 99 && data[i] > data[i + 2] + 40;
}
return [painted, warm];
"""


@pytest.fixture(scope="module")
def browser():
  binary, driver = map(shutil.which, ("chromium", "chromedriver"))
  if not (binary and driver) and not os.environ.get("CI"):
    pytest.skip("needs chromium and chromedriver on the PATH")
  options = webdriver.ChromeOptions()
  options.binary_location = binary
  flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
  flags += " disable-component-update disable-sync window-size=1100,1000"
  flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
  for flag in flags.split():
    options.add_argument(f"--{flag}")
  options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
  with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
    chrome.set_network_conditions(offline=True, latency=0, throughput=0)
    yield chrome


def open_report(browser, directory, attack=perturb_two_points, skipped=None, **options):
  """Opens the report of five clouds, of which the last two are misclassified."""
  model = pcjax.as_classifier(
    make_width_model(), class_names=(MARKUP, "wide", "c"), name=MARKUP
  )
  data = dataclasses.replace(
    pcjax.sample_shapes(num_points=64).take(slice(5)),
    labels=np.array([0, 0, 0, 2, 2]),
    class_names=None,
    names=("a", MARKUP, "c", "d", "é" * 200),
    skipped=skipped or {},
  )
  result = pcjax.run(attack, model, data.clouds, data.labels, toys.KEY, **options)
  pcjax.save_results(directory / "run", model, data, result, attack=MARKUP)
  moved_report = shutil.move(directory / "run/report.html", directory)
  browser.get(f"file://{moved_report}")
  assert browser.get_log("browser") == []


def find_element(browser, selector):
  return browser.find_element("css selector", selector)


def get_texts(browser, selector):
  return [element.text for element in browser.find_elements("css selector", selector)]


def count_pixels(browser, canvas):
  return browser.execute_script(COUNT_WARM_PIXELS, find_element(browser, canvas))


def test_the_page_has_the_rates_classes_and_histograms(browser, tmp_path):
  open_report(browser, tmp_path)
  assert get_texts(browser, "#rates strong") == ["60.0%", "100.0%", "100.0%"]
  low, high = stats.binomtest(3, 5).proportion_ci(method="wilson")
  assert f"3/5 · {low:.1%} to {high:.1%}" in find_element(browser, "#rates").text
  assert get_texts(browser, "#classes .number") == ["100%", "100%", "0%", "\N{EN DASH}"]
  assert (
    get_texts(browser, "#rows td:nth-child(5)")
    == ["success"] * 3 + ["misclassified when clean"] * 2
  )
  histograms = browser.find_elements("css selector", "#histograms svg")
  assert len(histograms) == 4
  for histogram in histograms:
    bars = histogram.find_elements("css selector", "title")
    assert sum(int(bar.get_attribute("textContent").split()[0]) for bar in bars) == 3
  assert not browser.execute_script("return performance.getEntriesByType('resource')")


def test_audit_page_has_curves_and_escapes_names(browser, tmp_path):
  model = pcjax.as_classifier(make_mean_model(), class_names=(MARKUP, "b"), name=MARKUP)
  data = pcjax.Dataset(
    CLOUDS[4:6], np.zeros(2, int), None, ("a", MARKUP), (Frame(),) * 2
  )
  pcjax.evaluate(model, data, out=tmp_path, progress=False)
  browser.get(f"file://{tmp_path}/report.html")
  assert browser.get_log("browser") == []
  assert get_texts(browser, "#rates strong") == ["100.0%", "50.0%"]
  accuracies = ["100.0%"] * 3 + ["50.0%"] + ["0.0%"] * 3
  assert get_texts(browser, "#by_epsilon td.number") == accuracies
  assert get_texts(browser, "#rows td:nth-child(3)") == [
    "ε = 0.02, dense",
    "ε = 0.05, dense",
  ]
  checks = find_element(browser, "#checks").text
  assert "Transfer is left out" in checks
  assert "With only 2 clouds" in checks
  assert "No check" not in checks
  assert find_element(browser, "#classes_by_points .name").text == MARKUP
  assert not browser.find_elements("css selector", "img")
  find_element(browser, "#curves a").click()
  assert "least ε" in browser.title


def test_names_are_escaped(browser, tmp_path):
  open_report(browser, tmp_path, skipped={MARKUP: MARKUP})
  find_element(browser, "[data-view='1']").click()
  assert browser.title == f"{MARKUP} on {MARKUP} · pcjax"
  for selector in (
    "#clean_prediction",
    "#skipped b",
    "#classes .name",
    "[data-view='1']",
  ):
    assert find_element(browser, selector).text == MARKUP
  assert Select(find_element(browser, "#choice")).first_selected_option.text == MARKUP
  assert not browser.find_elements("css selector", "img")


def test_both_clouds_rotate_together_and_moved_points_are_colored(browser, tmp_path):
  open_report(browser, tmp_path)
  assert find_element(browser, "#caption").text == "2 points moved"
  (painted, warm), (_, marked) = (
    count_pixels(browser, "#clean"),
    count_pixels(browser, "#adversarial"),
  )
  assert painted > 300
  assert warm == 0 < marked

  def capture_frames():
    canvases = browser.find_elements("css selector", "canvas")
    return [
      browser.execute_script("return arguments[0].toDataURL()", c) for c in canvases
    ]

  spinning = capture_frames()
  webdriver.ActionChains(browser).pause(0.3).click(
    find_element(browser, "#spin")
  ).perform()
  before = capture_frames()
  assert spinning != before == capture_frames()
  drag = webdriver.ActionChains(browser).drag_and_drop_by_offset
  drag(find_element(browser, "#clean"), 80, 20).perform()
  assert all(old != new for old, new in zip(before, capture_frames(), strict=True))
  find_element(browser, "#previous").click()
  assert find_element(browser, "#label").text == "Its label is c"


@pytest.mark.parametrize(
  ("attack", "caption"),
  [
    (
      lambda *arguments: perturb_two_points(*arguments, keep=50),
      "14 points removed, 2 moved",
    ),
    (lambda model, points, label, key: points * np.nan, "0 points moved"),
    (lambda model, points, label, key: points[np.r_[:64, :6]], "6 points added"),
  ],
)
def test_degenerate_results_render_in_a_narrow_window(
  browser, tmp_path, attack, caption
):
  browser.set_window_size(400, 800)
  try:
    open_report(browser, tmp_path, attack)
    assert find_element(browser, "#caption").text == caption
    assert browser.execute_script("return document.body.scrollWidth <= innerWidth")
  finally:
    browser.set_window_size(1100, 1000)


def test_a_notebooks_drawing_runs_in_its_frame(browser, tmp_path):
  cloud = jnp.asarray(toys.make_clouds(1)[0])
  drawing = pcjax.show(
    make_width_model(),
    cloud,
    perturb_two_points(make_width_model(), cloud, 0, toys.KEY),
    names=[MARKUP],
  )
  assert drawing._repr_png_().startswith(b"\x89PNG")
  (tmp_path / "cell.html").write_text(f"<meta charset=utf-8>{drawing._repr_html_()}")
  browser.get(f"file://{tmp_path}/cell.html")
  browser.switch_to.frame(0)
  assert get_texts(browser, "#clean_prediction, #prediction, option") == [
    MARKUP,
    "=1+1",
    "wide",
  ]
  assert count_pixels(browser, "#adversarial")[1] > 0
