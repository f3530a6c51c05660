"""Usage: check_report.py ANALYZER. Uses the HTML report in Chromium as a reader would."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import snapshots
from playwright.sync_api import Page, expect, sync_playwright

ANALYZER = sys.argv[1]
CORPUS = Path(__file__).resolve().parents[2] / "corpus"
PINNED = CORPUS / "h100/pinned_segments.ingcap"


def show(page: Page, folder: Path, capture: Path) -> None:
    html = folder / f"{capture.parent.name}-{capture.stem}.html"
    subprocess.run([ANALYZER, "report", capture, "-o", html], check=True, capture_output=True)
    assert html.stat().st_size < 10_000_000
    page.goto(html.as_uri())
    expect(page.locator("#ledger .plot path").first).to_be_attached()
    text = page.inner_text("main")
    assert not any(word in text for word in ("undefined", "NaN", "null", "[object")), text
    ms = page.evaluate("performance.getEntriesByType('navigation')[0].domComplete")
    print(f"{capture.name}: {html.stat().st_size:,} bytes, drawn in {ms:.0f} ms")


def says_what_explain_says(page: Page) -> None:
    report = json.loads(subprocess.check_output([ANALYZER, "explain", PINNED, "--json"]))
    expect(page.locator("h1")).to_have_text(report["verdict"]["headline"])
    expect(page.locator("#fixes")).to_contain_text(report["findings"][0]["fixes"][0]["conf"])
    expect(page.locator("#trials tr", has_text="as recorded")).to_contain_text("Fails")
    expect(page.locator("#trials tr", has_text="expandable_segments")).to_contain_text("Fits")
    for text in ("OOM, asking for 6.00 GiB", "Onset", "Retry"):
        expect(page.locator("#ledger")).to_contain_text(text)

    # The job pins six segments with one tensor each, and then asks for 6 GiB.
    drawn = page.evaluate("""() => Object.fromEntries(["request", "pinned"].map((kind) => [kind,
        [...document.querySelectorAll(`#map .plot rect.${kind}`)]
            .reduce((all, rect) => all + rect.width.baseVal.value, 0)]))""")
    pinned = report["allocators"][0]["focus"]["inactive_split_bytes"]
    assert abs(drawn["request"] / drawn["pinned"] * pinned / (6 << 30) - 1) < 0.01, drawn
    expect(page.locator("#map .plot .pinning")).to_have_count(6)


def pointing_shows_stacks(page: Page) -> None:
    inspector = page.locator("#map .inspector")
    page.locator("#map .plot .live").first.hover()
    expect(inspector).to_contain_text("frozen_base")
    page.locator("#map .plot .pinning").first.hover()
    expect(inspector).to_contain_text("pins its segment")
    expect(inspector).to_contain_text("in pinned_segments")
    expect(inspector).not_to_contain_text("frozen_base")


def keyboard_works(page: Page) -> None:
    """Tab reaches every chart, and keys change what its section says."""
    page.reload()
    keys = {"ledger": "Home", "map": "Home", "flame": "ArrowDown", "latency": "Home"}
    for _ in range(60):
        page.keyboard.press("Tab")
        section = page.evaluate("document.activeElement.closest('.plot')?.closest('section').id")
        if key := keys.pop(section, None):
            before = page.inner_text(f"#{section}")
            page.keyboard.press(key)
            assert page.inner_text(f"#{section}") != before, section
    assert not keys, keys
    page.locator("#map .plot").press("ArrowDown")
    expect(page.locator("#map .inspector")).to_contain_text("pins its segment")
    page.get_by_role("slider").press("Home")
    expect(page.locator("#map .plot .pinning")).to_have_count(0)


def themes_and_widths_work(page: Page) -> None:
    ground = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(ground)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(ground) != light
    page.locator("#theme").press("Enter")
    assert page.evaluate(ground) == light
    page.set_viewport_size({"width": 375, "height": 700})
    page.wait_for_function("document.documentElement.scrollWidth <= 375")
    page.set_viewport_size({"width": 1200, "height": 900})


def names_stay_text(page: Page) -> None:
    shown = [name.encode("unicode_escape").decode() for name in snapshots.HOSTILE[:-1]]
    seen = page.locator("#findings").text_content() or ""
    for name in [*shown, r"\u{1b}[2J\u{202e}"]:
        assert f"in {name}" in seen, name
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)
    assert not {"\x1b", "\u202e"} & set(page.content())


def every_view_draws(page: Page, views: int) -> None:
    expect(page.locator("#view option")).to_have_count(views)
    seen = {page.inner_text("#flame")}
    for index in (0, 1, views - 1):
        page.select_option("#view", index=index)
        expect(page.locator("#map .plot rect").first).to_be_attached()
        seen.add(page.inner_text("#flame"))
    assert len(seen) > 1


def main() -> None:
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder, problems = Path(name), []
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 900}, offline=True)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error.stack)))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.on("request", lambda r: None if r.is_navigation_request() else problems.append(r.url))

        show(page, folder, PINNED)
        says_what_explain_says(page)
        pointing_shows_stacks(page)
        keyboard_works(page)
        themes_and_widths_work(page)
        for case in ("healthy.expandable", "driver_bypass", "graph_pools", "record_stream"):
            show(page, folder, CORPUS / f"h100/{case}.ingcap")
        show(page, folder, CORPUS / "synthetic/ranks.ingcap")
        expect(page.locator("#view option:checked")).to_contain_text("failed")
        every_view_draws(page, 8)

        show(page, folder, snapshots.write(folder / "hostile.pickle", snapshots.HOSTILE, 20, 1))
        names_stay_text(page)
        names = [f"layer_{number}_{'x' * 100}" for number in range(20_000)]
        show(page, folder, snapshots.write(folder / "blocks.pickle", names, 2_000, 50))
        expect(page.locator("#flame")).to_contain_text("in 100,000 blocks")
        show(page, folder, snapshots.write(folder / "many.pickle", names[:300], 60, 5, devices=64))
        every_view_draws(page, 64)
        assert not problems, problems


if __name__ == "__main__":
    main()
