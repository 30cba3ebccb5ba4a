"""The HTML page, in headless Chromium. No test may log an error or make a request."""

import json

import dump_targets
import pytest
from command import ampgraph
from dump_targets import ODD_SCOPE, ODD_WEIGHT

import amp
from amp._views import html
from amp.graph._text import printable

pytest.importorskip("selenium", reason="the viewer's tests need selenium")
import browser
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

pytestmark = pytest.mark.skipif(
    not (browser.CHROMIUM and browser.DRIVER), reason="needs chromium and chromedriver on PATH"
)
STACK = "block0 \u2026 block4 \u00d75"


class Page:
    def __init__(self, driver, path):
        self.driver, self.path = driver, path

    def open(self, text):
        self.path.write_text(text, encoding="utf-8")
        self.driver.get(self.path.as_uri())
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def dump(self, name, flags=""):
        self.open(ampgraph(f"dump dump_targets:{name} -f html {flags}"))

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def each(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((e) => {expression})"
        return self.driver.execute_script(script, selector)

    def names(self, selector=".item"):
        return self.each(selector, "e.dataset.name")

    def click(self, name, selector=".item"):
        element = self.each(selector, "e")[self.names(selector).index(name)]
        element.find_element("css selector", "text").click()

    @property
    def panel(self):
        return self.find("#panel").text


@pytest.fixture(scope="module")
def driver():
    with browser.start() as driver:
        driver.get("about:blank")
        driver.get_log("performance")
        yield driver


@pytest.fixture
def page(driver, tmp_path):
    page = Page(driver, tmp_path / "page.html")
    yield page
    events = (json.loads(entry["message"])["message"] for entry in driver.get_log("performance"))
    asked = {e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"}
    assert driver.get_log("browser") == []
    assert {url for url in asked if not url.startswith("data:")} == {page.path.as_uri()}


def test_repeated_blocks_start_folded_and_unfold_and_fold(page):
    page.dump("blocks")
    first = page.names()
    assert STACK in first
    assert "100.0%\nof matmul FLOPs in half" in page.panel
    page.click(STACK)
    assert [name for name in page.names() if name.startswith("block")] == [f"block{i}" for i in range(5)]
    page.click("block1")
    assert {"linear", "layer_norm", "block1/dense/weight"} <= {*page.names()}
    assert "16.7% of the graph's" in page.panel
    page.click("block1", ".heading")
    assert "block1/dense/weight" not in page.names()
    # Some versions of chromedriver refuse to send keys to an SVG element.
    page.driver.execute_script("arguments[0].focus()", page.find(".heading"))
    ActionChains(page.driver).send_keys(Keys.ENTER).perform()
    assert page.names() == first


def test_search_select_and_the_switch(page):
    page.dump("blocks", "--deny scope:block3")
    page.find("#search").send_keys("linear BLOCK2")
    assert page.names(".match") == [STACK]
    page.find("#search").send_keys(Keys.ENTER)
    assert page.names(".selected") == ["linear"]
    for expected in (
        "block2/dense",
        amp.lists.family_of("linear").reason,
        "f16[16,16]",
        "x = x + layers.linear(",
    ):
        assert expected in page.panel
    assert "f16[16,16]" in page.each(".arrow.half text", "e.textContent")
    widths = [
        page.each(f"#scene .arrow.{t} path", "getComputedStyle(e).strokeWidth")[0] for t in ("half", "f32")
    ]
    assert widths[0] != widths[1]

    page.find("#before").click()
    assert page.names(".selected") == ["linear"]
    assert "f16" not in page.panel + page.find("#scene").text
    page.find("#after").click()
    page.click("cast")
    assert "rounded for linear" in page.panel
    page.find("#search").send_keys(Keys.CONTROL, "a", Keys.NULL, "deny= linear", Keys.ENTER)
    assert "deny='scope:block3'" in page.panel


def test_pan_and_zoom(page):
    page.dump("blocks")
    item = page.find(".item.group")
    start = item.rect
    ActionChains(page.driver).click_and_hold(item).move_by_offset(30, 0).move_by_offset(
        30, 0
    ).release().perform()
    assert item.rect["x"] == pytest.approx(start["x"] + 60, abs=2)  # The drag did not unfold it.
    wheel = ActionChains(page.driver).key_down(Keys.CONTROL)
    wheel.scroll_from_origin(ScrollOrigin.from_element(item), 0, -100).key_up(Keys.CONTROL).pause(
        0.2
    ).perform()
    assert item.rect["width"] > 1.2 * start["width"]
    page.find("#fit").click()
    assert item.rect == pytest.approx(start)


@pytest.mark.parametrize("name", ["control_flow", "gradient"])
def test_everything_unfolds(page, name):
    page.dump(name)
    for _ in range(6):
        if page.names(".item.group"):
            page.find("#unfold").click()
    assert page.names(".item.group") == []
    assert page.names().count("dot_general") == ampgraph(
        f"dump dump_targets:{name} -f text --stage after"
    ).count("= dot_general(")


def test_findings_are_drawn_and_the_culprit_is_shown_first(page):
    rewrite = dump_targets.stack.report(dump_targets.shaped(16, 16))._rewrite
    products = [node.origin for node in rewrite.after.walk() if node.op == "linear"]
    findings = {
        products[0]: ("ok", {"largest": "3.5"}),
        products[2]: ("culprit", {"overflow": "<i>12%</i> of values"}),
        products[3]: ("damaged", {}),
    }
    page.open(html.page(rewrite, findings))
    assert page.names(".item.culprit.selected") == ["linear"]
    assert page.names(".item.damaged") == ["block3"]
    assert "<i>12%</i> of values" in page.panel
    assert "block2/dense" in page.panel


def test_float8(page):
    page.dump("blocks", "--dtype float8 --float8-min-size 16")
    assert "83.3%\nof matmul FLOPs in f8" in page.panel
    assert "5 matmuls in f8" in page.find(".item.group.f8").text


def test_odd_names_stay_text_in_a_notebook_frame(page):
    page.open(
        "<!DOCTYPE html><link rel=icon href=data:,>"
        + html.notebook(ampgraph("dump dump_targets:odd -f html"))
    )
    page.driver.switch_to.frame(0)
    page.find("#search").send_keys("dot_general", Keys.ENTER)
    assert printable(ODD_SCOPE) in page.panel
    assert printable(ODD_WEIGHT) in page.panel
    assert page.names(".heading") == [printable(ODD_SCOPE)]
    assert page.each("#injected, img", "e") == []
    page.driver.switch_to.default_content()


def test_50000_nodes_give_a_table_and_a_page_that_refuses_too_much(page):
    fn, args = dump_targets.chain(16_667)
    report = amp.autocast(fn, fuse=False).report(*args)
    assert "sin 16,667 f32" in " ".join(str(report).split())
    page.open(html.page(report._rewrite))
    assert len(page.names()) < 20
    page.find("#unfold").click()
    shown = page.names()
    page.find("#unfold").click()
    assert "the limit is 600. Fold other groups first" in page.find("#notice").text
    assert page.names() == shown
    page.find("#search").send_keys("#16000 cos", Keys.ENTER)
    assert page.names(".selected") == ["cos"]
    assert "fn #16000" in page.names(".heading")
