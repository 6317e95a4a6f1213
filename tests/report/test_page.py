"""The report in a real browser."""

import contextlib
import json
import runpy
import shutil
from pathlib import Path

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.agents import stream_of, user
from tests.support.archives import rollout, write_archive
from tests.support.manuals import connect
from tests.support.releases import ROOT
from tests.support.tools import require

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)

MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!-- <b>&amp; %{x}"


@pytest.fixture(scope="module")
async def browser():
    program = require(Path(shutil.which("chromium") or shutil.which("google-chrome") or "/usr/bin/chromium"))
    async with async_playwright() as playwright:
        # The browser finds no host at all, so its own background calls go nowhere either.
        launched = await playwright.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        yield launched
        await launched.close()


@pytest.fixture
def opened(browser, rollq, tmp_path):
    @contextlib.asynccontextmanager
    async def report():
        await rollq("report", "run")
        page, problems, url = await browser.new_page(offline=True), [], (tmp_path / "report.html").as_uri()
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda request: request.url == url or problems.append(request.url))
        await page.goto(url, timeout=120_000)
        await expect(page.locator("#groups-title")).to_contain_text("Step")
        yield page
        assert problems == [] and await page.evaluate("window.ran") is None
        await page.close()

    return report


async def lines(page, title):
    chart = page.get_by_role("img", name=f"{title} by step", exact=False).first
    traces = await chart.evaluate("chart => chart.data.map(trace => [trace.name, trace.x, trace.y])")
    return {name: dict(zip(x, y, strict=True)) for name, x, y in traces}


def mean(line, steps):
    values = [line[step] for step in steps if line[step] is not None]
    return sum(values) / len(values)


async def test_both_causes_of_the_examples_collapse_are_found_by_keyboard(fleet, opened, tmp_path, monkeypatch):
    await fleet.start()
    connect(fleet, monkeypatch)
    await runpy.run_path(ROOT / "examples" / "collapse.py")["main"](str(tmp_path / "run"))
    async with opened() as page:
        reward, failed, grading = [await lines(page, title) for title in ("Reward", "Failed", "Grading")]
        early, late = range(1, 20), range(40, 51)
        assert mean(reward["math"], early) > 0.3 and mean(reward["math"], late) == 0
        assert mean(grading["math"], late) >= 0.3 and mean(failed["math"], late) == 0
        assert mean(failed["code"], early) == 0 and mean(failed["code"], late) > 0.5
        assert list(await lines(page, "Dropped groups")) == ["failed"]
        await expect(page.locator("#causes tr")).to_have_count(2)

        # These are the environment, the step, the slider, the link to the groups, and the cause's first step.
        for key in ["Tab"] * 5 + ["Enter"]:
            await page.keyboard.press(key)
        await expect(page.locator("#groups-title")).to_contain_text("Step 2")
        await page.keyboard.press("Tab")
        # A table that is wider than the window takes the focus first, so that it can be scrolled.
        if await page.locator("#figures:focus").count():
            await page.keyboard.press("Tab")
        await page.keyboard.press("Enter")
        group = page.locator(".group[open]")
        await expect(group).to_contain_text("Failed: code")
        await expect(group.locator("details[open]")).to_contain_text("has no disk space left")

        await page.locator("#slider").press("End")
        await page.keyboard.press("ArrowLeft")
        await expect(page.locator("#groups-title")).to_have_text("Step 49")
        await page.locator("#environment").press("End")
        await expect(page.locator(".group", has_text="code")).to_have_count(0)
        assert list(await lines(page, "Reward")) == ["math"]


async def test_markup_stays_text_wherever_it_stands(client, fleet, opened, tmp_path):
    await fleet.start()
    call = {"id": "1", "type": "function", "function": {"name": "run", "arguments": json.dumps({"code": MARKUP})}}

    async def solve(episode, task):
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        await episode.chat([user(f"asked {MARKUP}"), called, {"role": "tool", "content": f"output {MARKUP}"}])
        await episode.log(**{"<i>name</i>": f"logged {MARKUP} \udc80"})
        if task == "fails":
            raise ValueError(MARKUP)
        return 1

    names = {"fails": "<b>bold</b>", MARKUP: "<a href='https://example.com'>&lt;", "last": "__proto__"}
    stream = stream_of(client, names, solve, batch_size=2, environment=names.get, archive=tmp_path / "run")
    assert len([groups async for groups in stream]) == 1
    await write_archive(tmp_path / "run", [(2, [rollout("id", 0, 1, MARKUP, environment="last")])], stream._record.name)
    async with opened() as page:
        assert MARKUP in await page.locator(".group dd").all_text_contents()
        await page.locator("#step").fill("1")
        await expect(page.locator(".group")).to_have_count(3)
        texts = await page.locator(".group dd").all_text_contents()
        arguments = json.dumps({"code": MARKUP}, separators=(",", ":"))
        assert {f"asked {MARKUP}", f"output {MARKUP}", f"run({arguments})", rf"logged {MARKUP} \udc80"} <= set(texts)
        await expect(page.locator("#causes")).to_contain_text(MARKUP)
        assert await page.locator("#legend > span").all_text_contents() == sorted([*names.values(), "last"])
        chart = page.get_by_role("img", name="Length by step")
        await chart.evaluate("chart => Plotly.Fx.hover(chart, { xval: 1 })")
        await expect(chart.locator(".hoverlayer .legendtext")).to_contain_text(sorted(names.values()))
        await expect(page.locator("img, i, svg a, main script")).to_have_count(0)


async def test_it_follows_the_color_scheme_and_a_click_on_a_chart_chooses_a_step(opened, tmp_path):
    await write_archive(tmp_path / "run", [(step, [rollout(f"g{step}", 0, step)]) for step in (1, 2, 3)])
    async with opened() as page:
        for scheme, text, background in (
            ("dark", "230, 237, 243", "17, 21, 26"),
            ("light", "28, 33, 40", "255, 255, 255"),
        ):
            await page.emulate_media(color_scheme=scheme)
            await expect(page.locator("body")).to_have_css("background-color", f"rgb({background})")
            await expect(page.locator(".xtick text").first).to_have_css("fill", f"rgb({text})")
        await page.locator(".nsewdrag").first.hover(force=True)
        await expect(page.locator(".hoverlayer .legend").first).to_be_visible()
        await page.locator(".nsewdrag").first.click(force=True)
        await expect(page.locator("#groups-title")).to_have_text("Step 2")
