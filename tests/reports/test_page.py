import shlex
import shutil

import pytest

from reports.page import as_page
from tests.reports.samples import flushed, full_report, hostile_report, report, with_evidence

pytestmark = pytest.mark.extras


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report's page, and sees that it raises no error or dialog and fetches nothing."""
    file, surprises, pages = tmp_path / "it's a run" / "report.html", [], []
    file.parent.mkdir()

    def opened(report, fragment="", **options):
        file.write_bytes(as_page(report))
        pages.append(page := browser.new_page(offline=True, **options))
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: surprises.append(error))
        page.on("dialog", lambda dialog: (surprises.append(dialog), dialog.dismiss()))
        page.on("request", lambda sent: sent.is_navigation_request() or surprises.append(sent))
        page.goto(file.as_uri() + fragment)
        return page

    yield opened
    for page in pages:
        page.close()
    assert not surprises


def words(locator):
    return " ".join(locator.inner_text().split())


def shown(page):
    return page.locator(".finding:not([hidden])").count()


def test_the_page_reads_without_its_script(opened):
    page = opened(full_report(), java_script_enabled=False)
    assert words(page.locator("h1")) == (
        "FAIL 1 new finding, 1 known, 1 fixed; incomplete: y of f was never conclusive on cpu"
    )
    assert page.locator(".status").all_inner_texts() == ["new", "known", "fixed"]
    finding = words(page.locator(".finding").first)
    for text in (
        "input file[7] f32 7.34683969e-40 0x1p-130 0x00080000 0 00000000 00010000000000000000000",
        "observed result[7] bf16 0 0x0p+0 0x0000 0 00000000 0000000 8 ULP away",
        "cuda skipped it is unavailable",
        "8 to 15 256",
        "to=bf16",
        f"accy replay cases/{flushed().signature}",
    ):
        assert text in finding
    assert "1 on cpu skipped: the sanitizer rejects it" in words(page.locator("#coverage"))
    assert page.locator(".matrix td").all_inner_texts() == ["__", "", "", "+s"]


def test_the_map_draws_the_errors_where_they_lie(opened):
    page = opened(full_report())
    box = page.locator(".map path").evaluate(
        "path => path.getBBox().x + ' ' + path.getBBox().width"
    )
    assert box == "60 4"


def test_a_thousand_findings_are_filtered_from_the_keyboard(opened):
    findings = [
        with_evidence(site=str(n), what=f"op{n}.", stage=f"pass{n % 4}", executor=f"e{n % 2}")
        for n in range(1000)
    ]
    page = opened(report(*findings, known={each.signature: "old" for each in findings[:100]}))
    assert (shown(page), page.locator(".finding[open]").count()) == (1000, 0)
    page.locator("select[name=status]").select_option("known")
    page.locator("select[name=executor]").select_option("e1")
    assert shown(page) == 50
    page.locator("select[name=stage]").select_option("pass3")
    assert words(page.locator("#filters output")) == "25 of 1,000"
    page.locator("h1").click()
    page.keyboard.type("/FLUSHED op43.")
    assert shown(page) == 1
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert findings[43].signature in words(page.locator(".finding[open]"))


def test_j_and_k_step_through_findings_and_a_link_opens_one(opened):
    page = opened(full_report())
    page.keyboard.type("jjjjk")
    assert words(page.locator(":focus .status")) == "known"
    page = opened(full_report(), f"#finding-{flushed(site='gone').signature}")
    assert page.locator("[data-status=fixed] .body").is_visible()


def test_the_matrix_can_be_narrowed_to_what_did_not_pass(opened):
    page = opened(full_report())
    page.get_by_label("only rows").check()
    assert page.locator(".matrix tbody th:visible").all_inner_texts() == ["convert to bf16"]


def test_the_command_that_is_copied_works_from_any_folder(opened, tmp_path):
    page = opened(full_report(), permissions=["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name="Copy").first.click()
    case = tmp_path / "it's a run" / "cases" / flushed().signature
    copied = page.evaluate("navigator.clipboard.readText()")
    assert shlex.split(copied) == ["accy", "replay", str(case)]


def test_users_text_stays_text(opened):
    page = opened(hostile_report())
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 1)
    spelled = "<img src=x onerror=alert(1)>\"' ]]> &amp; {{ 7*7 }} \\x00\\x1b[2J\\u202e"
    assert spelled in words(page.locator(".title").first)
    for name in ("stage", "executor"):
        page.locator(f"select[name={name}]").select_option(index=1)
    assert shown(page) == 2


@pytest.mark.parametrize(("scheme", "is_light"), [("light", True), ("dark", False)])
def test_the_page_follows_the_colour_scheme_and_fits_a_phone(opened, scheme, is_light):
    page = opened(full_report(), color_scheme=scheme, viewport={"width": 375, "height": 700})
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (background == "rgb(255, 255, 255)") == is_light
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
