"""The page, opened from disk in a real browser."""

import shutil

import pytest
from dataset.making import noise, numbered, records, render, rewrite, rows_of, scene_of
from PIL import Image
from playwright.sync_api import expect, sync_playwright

MARKUP = "</script><img src=x onerror=\"document.title='run'\"><b>bold</b> &amp; \u2028 `${1}` \\"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser, imgx, tmp_path):
    page, errors = browser.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("requestfailed", lambda request: "ABORTED" in request.failure or errors.append(request.url))

    def visit(folder):
        page.goto((tmp_path / imgx("gallery", folder).stdout.strip()).as_uri())
        return page

    yield visit
    page.close()
    assert errors == []


def test_paging_search_and_details(visit, tmp_path):
    rows = numbered(250)
    rows[230].prompt, rows[230].meta = "Café sign", {"class": "shopfront"}
    rows[7].id = "0123cafe89abcdef"
    render(tmp_path / "my set #1", rows)
    page = visit("my set #1")
    expect(page.locator("#count")).to_have_text("250 of 250 images")
    expect(page.locator(".card")).to_have_count(120)
    page.click("#next")
    expect(page.locator(".card").first).to_have_text("thing 120")
    for query, found in (("0123cafe89", ["thing 7"]), ("cafe", []), ("r249", ["thing 249"])):
        page.fill("#search", query)
        expect(page.locator(".card")).to_have_text(found)
    page.fill("#search", "SHOPFRONT cafe\u0301")
    expect(page.locator(".card")).to_have_text(["Café sign"])
    page.click(".card")
    expect(page.locator("#fields")).to_contain_text(f"seed: {records(tmp_path / 'my set #1')[230]['seed']}")
    expect(page.locator("#picture img")).to_have_js_property("naturalWidth", 8)
    page.keyboard.press("Escape")
    page.fill("#search", "")
    page.click("#next")
    page.locator(".card").nth(79).click()
    expect(page.locator("#prompt")).to_have_text("thing 199")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#prompt")).to_have_text("thing 200")


def test_boxes_are_drawn_on_request_with_y_first(visit, tmp_path):
    (row,) = rows_of("a cat")
    row.scene = scene_of("a cat")  # its box is [100, 500, 400, 900]
    render(tmp_path / "out", [row], size=(600, 300))
    page = visit("out")
    expect(page.locator(".card img")).to_have_js_property("naturalWidth", 384)
    expect(page.locator(".box")).to_be_hidden()
    page.check("#boxes")
    image, box = page.locator(".card img").bounding_box(), page.locator(".box").bounding_box()
    width, height = image["width"], image["height"]
    drawn = (box["y"] - image["y"]) / height, (box["x"] - image["x"]) / width, box["height"] / height, width / height
    assert drawn == pytest.approx((0.1, 0.5, 0.3, 2), abs=0.01)


def test_markup_is_shown_as_text(visit, tmp_path):
    (row,) = rows_of(MARKUP)
    row.id, row.meta, row.scene = MARKUP, {"__proto__": MARKUP}, scene_of(MARKUP)
    render(tmp_path / "<i>set", [row])
    page = visit("<i>set")
    page.click(".card")
    expect(page.locator("#detail")).to_be_visible()
    assert [page.text_content(part) for part in (".card span", "#prompt", "#picture .box")] == [MARKUP] * 3
    assert page.title() == page.text_content("h1") == "<i>set"
    expect(page.locator("img")).to_have_count(2)


def test_a_scene_that_was_edited_into_something_else_is_still_shown(visit, tmp_path):
    render(tmp_path / "out", numbered(2))
    scenes = ["my words", '{"compositional_deconstruction":{"elements":[{"bbox":5}]}}']
    rewrite(tmp_path / "out", [record | {"scene": scenes.pop(0)} for record in records(tmp_path / "out")])
    page = visit("out")
    page.locator(".card").first.click()
    expect(page.locator("#scene")).to_have_text("my words")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#scene")).to_contain_text('"bbox": 5')


def test_a_second_run_keeps_good_thumbnails_and_drops_what_has_gone(imgx, tmp_path):
    out = tmp_path / "out"
    render(out, numbered(4), size=(400, 8))
    imgx("gallery", "out")
    before = {path: path.stat().st_mtime_ns for path in out.rglob("*.jpg")}
    _, changed, deleted, broken = (out / record["file_name"] for record in records(out))
    noise(1, (800, 8)).save(changed)
    deleted.unlink()
    broken.write_text("not an image")
    assert "cannot be decoded: 1" in imgx("gallery", "out").stderr
    after = {Image.open(path).height: before.get(path) == path.stat().st_mtime_ns for path in out.rglob("*.jpg")}
    assert after == {8: True, 4: False} and len(list(out.rglob("*.jpg"))) == 2


def test_someone_elses_page_is_not_replaced(imgx, tmp_path):
    render(tmp_path / "out", numbered(1))
    (tmp_path / "out/gallery.html").write_text("mine")
    assert "imgx did not make it" in imgx("gallery", "out", status=2).stderr
    assert (tmp_path / "out/gallery.html").read_text() == "mine"
