// Uses the HTML report with a mouse, a keyboard and fingers, and holds its figures against `--json`.
// Usage: ANALYZER=path/to/ingero-analyze [BROWSERS=firefox] node --test report.test.js

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, statSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { after, afterEach, before, describe, test } from "node:test";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { BROWSERS, DESKTOP, PHONE, Reader } from "./browser.js";

const here = (path) => fileURLToPath(new URL(path, import.meta.url));
const corpus = (name) => here(`../../corpus/${name}.ingcap`);
const [TRAINING, PINNED, RANKS] = ["h100/healthy", "h100/pinned_segments", "synthetic/ranks"].map(corpus);
const CATEGORIES =
  "parameters gradients optimizer activations temporaries kv_cache communication workspace retained other".split(" ");
const CHART = "#timeline .plot";

const folder = mkdtempSync(join(tmpdir(), "ingero-report-"));
process.on("exit", () => rmSync(folder, { recursive: true }));

const runs = new Map();
/** Each command is run once for both browsers. */
function run(...command) {
  const id = command.join(" ");
  if (!runs.has(id)) runs.set(id, promisify(execFile)(command[0], command.slice(1), { maxBuffer: 1 << 26 }));
  return runs.get(id);
}

const json = async (...args) => JSON.parse((await run(process.env.ANALYZER, ...args, "--json")).stdout);

async function report(...args) {
  const path = join(folder, `${args.map((arg) => basename(arg)).join("+")}.html`);
  await run(process.env.ANALYZER, "report", ...args, "-o", path);
  assert.ok(statSync(path).size < 10_000_000);
  return path;
}

async function snapshot(name) {
  await run("python3", "-B", here("snapshots.py"), folder);
  return join(folder, `${name}.pickle`);
}

const total = (values) => values.reduce((all, value) => all + (value ?? 0), 0);
const inGib = (bytes) => `${(bytes / 2 ** 30).toFixed(2)} GiB`;

/** The timeline, the map and the flame graph each add up the cursor's moment in their own way. */
async function assertChartsAgree(reader) {
  const figures = await reader.figures();
  const live = total(CATEGORIES.map((name) => figures[name]));
  const map = await reader.data("#map [data-reserved]");
  assert.equal(map.pinned, figures.pinned ?? 0);
  assert.equal(
    map.reserved,
    live + total(["rounding", "pending", "pinned", "releasable"].map((name) => figures[name])),
  );
  const boxes = await reader.figures("#flame");
  for (const name of CATEGORIES.filter((each) => figures[each] > live / 50))
    assert.equal(boxes[name], figures[name], name);
  assert.doesNotMatch(await reader.text("#flame"), /before recording began/);
}

async function assertLedgerIs(reader, { ledger, categories }) {
  const { total: gpu, ...figures } = await reader.figures();
  const expected = [
    ...ledger.rows.filter((row) => row.name !== "live"),
    ...(categories ?? []).map(({ category, bytes }) => ({ name: category, bytes })),
  ];
  for (const { name, bytes } of expected) assert.equal(name in figures ? figures[name] : 0, bytes, name);
  assert.equal(total(CATEGORIES.map((name) => figures[name])), ledger.rows[0].bytes ?? 0);
  assert.equal(gpu ?? null, ledger.total_bytes);
}

function tests(name) {
  let reader;
  before(async () => {
    reader = await Reader.start(name);
  });
  afterEach(() => assert.deepEqual(reader.problems.splice(0), []));
  after(() => reader.browser.close());

  test("the verdict, the ledger, the pins and the fixes are those of explain", async () => {
    const explained = await json("explain", PINNED);
    const [[allocator], [finding]] = [explained.allocators, explained.findings];
    await reader.open(await report(PINNED));
    assert.equal(await reader.text("h1"), explained.verdict.headline);
    assert.ok((await reader.text("#fixes")).includes(finding.fixes[0].conf));
    assert.equal(
      await reader.text("#figures h2"),
      `At the OOM, ${(Math.floor(allocator.ledger.time_ns / 1e3) / 1e6).toFixed(6)} s`,
    );
    await assertLedgerIs(reader, allocator);
    await assertChartsAgree(reader);
    assert.equal((await reader.data("#map [data-pins]")).pins, total(finding.culprits.map((culprit) => culprit.count)));
    const bars = await reader.page.$$eval("#map .holes [data-bytes]", (nodes) =>
      nodes.map((node) => +node.dataset.bytes),
    );
    assert.deepEqual(bars, [6 * 2 ** 30, allocator.ledger.largest_free_block_bytes]);

    await reader.page.focus("#map .plot");
    await reader.keys("ArrowUp");
    assert.match(await reader.text("#details"), /30\.0 MiB tensor.*Pins4\.97 GiB.*in pinned_segments/);
  });

  test("a replay that fits stays under the limit, and the one that fails is marked", async () => {
    await reader.open(await report(PINNED));
    const heights = () =>
      reader.page.$eval("#trials svg", (chart) => ({
        limit: chart.querySelector(".limit").y1.baseVal.value,
        curves: [...chart.querySelectorAll(".curve")].map((curve) => curve.getBBox().y),
      }));
    const { limit, curves } = await heights();
    assert.ok(curves.length > 0 && curves.every((top) => top >= limit));
    await reader.click("::-p-xpath(//tr[contains(., 'as recorded')]//input)");
    assert.equal((await heights()).curves.length, curves.length + 2);
  });

  test("a mouse zooms from the whole run to one tensor, and a click holds it", async () => {
    const { mouse } = reader.page;
    await reader.open(await report(TRAINING));
    await assertLedgerIs(reader, (await json("explain", TRAINING)).allocators[0]);
    let at = await reader.within(CHART);
    await reader.drag(at(0.5, 0.5), at(0.7, 0.5));
    const dragged = await reader.zoom();
    await mouse.wheel({ deltaY: -240 });
    const wheeled = await reader.zoom();
    assert.ok(wheeled.length < 0.6 * dragged.length && wheeled.low > dragged.low);
    const small = await reader.within("#timeline .overview");
    await reader.drag(small(0.4, 0.5), small(0.3, 0.5));
    const moved = await reader.zoom();
    assert.ok(moved.high < wheeled.low && Math.abs(moved.length / wheeled.length - 1) < 0.01);

    await reader.pressButton("Typical step");
    assert.match(await reader.text(CHART), /forward.*backward/);
    at = await reader.within(CHART);
    for (const share of [0.2, 0.45, 0.8]) {
      await mouse.move(...at(share, 0.5));
      await reader.drawn();
      await assertChartsAgree(reader);
    }
    await mouse.click(...at(0.4, 0.73));
    await reader.drawn();
    const held = await reader.text("#details");
    assert.match(
      held,
      /tensorCategoryActivations.*layer \d+.*Allocated\d+\.\d{6} s step \d+, forward.*Freed.*backward.*in forward/,
    );
    await mouse.move(...at(0.5, 0.8));
    await reader.drawn();
    assert.equal(await reader.text("#details"), held);

    await reader.pressButton("Zoom to it");
    assert.ok(await reader.page.$eval(`${CHART} .chosen`, (band) => band.getBBox().height > 25));
    await mouse.click(...(await reader.within("#map .plot"))(0.01, 0.05));
    await mouse.move(5, 5);
    await reader.drawn();
    assert.notEqual(await reader.text("#details"), held);
    assert.match(await reader.text("#details.held"), /tensorCategory.*Segment/);
  });

  test("the keyboard reaches every chart, and its first press moves the cursor", async () => {
    await reader.open(await report(TRAINING), "#axis=times");
    const reached = new Set();
    for (let presses = 0; presses < 60 && !reached.has("latency"); presses++) {
      await reader.page.keyboard.press("Tab");
      reached.add(await reader.page.evaluate(() => document.activeElement.closest(".plot")?.closest("section").id));
    }
    for (const id of ["timeline", "map", "flame", "latency"]) assert.ok(reached.has(id), id);
    await reader.keys("Home");
    assert.match(await reader.text("#latency"), / from /);

    await reader.page.focus(CHART);
    const seen = new Set();
    for (const key of ["Home", "ArrowRight", "ArrowRight", "End", "PageUp", "PageUp", "."]) {
      await reader.keys(key);
      assert.ok(!seen.has(await reader.text("#figures")), key);
      seen.add(await reader.text("#figures"));
    }
    await assertChartsAgree(reader);
    await reader.keys("+");
    const once = await reader.zoom();
    await reader.keys("+", "ArrowUp");
    assert.ok(Math.abs((await reader.zoom()).length / once.length - 0.5) < 0.01);
    assert.match(await reader.text("#details"), /CategoryParameters/);
    await reader.keys("Enter");
    assert.ok((await reader.url()).memory);
    await reader.keys("Escape", "Escape");
    assert.deepEqual(Object.keys(await reader.url()), ["axis", "at"]);

    await reader.page.focus("#flame .plot");
    await reader.keys("ArrowDown");
    assert.equal((await reader.data("#flame .readout")).bytes, (await reader.figures()).parameters);
  });

  test("search finds a layer and a function", async () => {
    await reader.open(await report(TRAINING));
    const found = async (text) => {
      await reader.page.focus("[type=search]");
      await reader.page.$eval("[type=search]", (box) => box.select());
      await reader.page.keyboard.type(text);
      await reader.drawn();
      return reader.text(".found");
    };
    assert.match(await found("layer 3"), /^Found [1-9].*At the cursor: [1-9]/);
    assert.match(await found("zz"), /^Found 0 tensors/);
    assert.equal((await reader.texts("#flame .lit")).length, 0);
    await found("_init_g");
    assert.ok(
      (await reader.text(".found")).includes(
        `At the cursor: ${((await reader.figures()).optimizer / 2 ** 20).toFixed(1)} MiB`,
      ),
    );
    assert.ok((await reader.texts("#flame .lit")).length > 0);
  });

  test("fingers pinch, pan and tap at a phone's width, in the dark", async () => {
    await reader.page.setViewport(PHONE);
    await reader.open(await report(TRAINING));
    const ground = () => reader.page.evaluate(() => getComputedStyle(document.body).backgroundColor);
    const light = await ground();
    await reader.touch([(await reader.within("#theme"))(0.5, 0.5)]);
    assert.notEqual(await ground(), light);
    assert.ok(await reader.page.evaluate((width) => document.documentElement.scrollWidth <= width, PHONE.width));

    const at = await reader.within(CHART);
    const slide = (...shares) => shares.map((share) => at(share, 0.5));
    await reader.touch(slide(0.5, 0.4, 0.3), slide(0.6, 0.7, 0.8));
    const pinched = await reader.zoom();
    await reader.touch(slide(0.7, 0.6, 0.4));
    const panned = await reader.zoom();
    assert.ok(panned.low > pinched.low && Math.abs(panned.length / pinched.length - 1) < 0.01);
    await reader.touch([at(0.5, 0.8)]);
    assert.match(await reader.text("#details.held"), /tensorCategory/);
    await reader.touch([(await reader.within("[aria-label='Let go']"))(0.5, 0.5)]);
    assert.equal((await reader.texts("#details.held")).length, 0);
    await reader.touch([(await reader.within("#map .plot"))(0.1, 0.05)]);
    assert.match(await reader.text("#details.held"), /tensorCategory.*Segment/);
    await reader.page.setViewport(DESKTOP);
  });

  test("rank, moment and zoom survive Back, a reload and a pasted link", async () => {
    const { allocators, ranks } = await json("explain", RANKS);
    const shown = async () => [
      await reader.page.$eval("#view", (select) => select.selectedOptions[0].text),
      ...(await reader.texts(`#facts, #figures, ${CHART}`)),
    ];
    await reader.open(await report(RANKS));
    const first = await shown();
    assert.ok(first[0].startsWith(ranks.first.label) && first[1].startsWith(ranks.first.label));
    assert.ok((await reader.text("#peers")).includes(inGib(ranks.differences[0].peers_median_bytes)));

    await reader.page.select("#view", "1");
    await reader.drawn();
    await reader.loaded();
    await assertLedgerIs(reader, allocators[1]);
    const second = await shown();
    await reader.page.focus(CHART);
    await reader.keys("ArrowLeft", "+");
    const [link, zoomed] = [`#${new URLSearchParams(await reader.url())}`, await shown()];
    assert.notDeepEqual(zoomed, second);
    await reader.page.reload();
    await reader.loaded();
    assert.deepEqual(await shown(), zoomed);
    while ((await reader.url()).at) await reader.back();
    assert.deepEqual(await shown(), second);
    await reader.back();
    await reader.loaded();
    assert.deepEqual(await shown(), first);
    await reader.open(await report(RANKS), link);
    assert.deepEqual(await shown(), zoomed);
    await reader.open(await report(RANKS), "#view=99&zoom=9e99_1e100&at=1e30&tensor=0.5&memory=x&block=99999");
  });

  test("two runs show what diff says", async () => {
    const pair = [PINNED, corpus("h100/pinned_segments.expandable")];
    const diff = await json("diff", ...pair);
    await reader.open(await report(...pair));
    assert.ok((await reader.text("#difference")).includes(diff.verdict));
    assert.ok(
      (await reader.text("#difference")).includes(
        `Peak reserved${inGib(diff.before.peak_reserved_bytes)}${inGib(diff.after.peak_reserved_bytes)}`,
      ),
    );
  });

  test("a change to the code is drawn, and what is projected is dashed", async () => {
    const capture = corpus("synthetic/finetune");
    const [fix] = (await json("explain", capture)).findings[0].fixes;
    await reader.open(await report(capture));
    assert.ok((await reader.text("#changes tbody tr")).endsWith(fix.text + inGib(fix.peak_allocated_bytes)));
    const dashes = await reader.page.$$eval("#changes .curve", (all) =>
      all.map((curve) => getComputedStyle(curve).strokeDasharray),
    );
    assert.equal(fix.basis, "projected");
    assert.ok(dashes.some((dash) => dash !== "none"));
  });

  test("the peak against the batch is that of plan", async () => {
    const plan = await json("plan", TRAINING, "--sizes", "8");
    await reader.open(await report(TRAINING, "--sizes", "8"));
    assert.ok((await reader.text("#sizes svg")).includes(`Largest that fits: ${plan.largest}`));
    const { size, peak_allocated_bytes: peak } = plan.curve.at(-1);
    assert.ok((await reader.texts("#sizes tbody tr")).at(-1).startsWith(size + inGib(peak)));
  });

  test("names from a capture stay text", async () => {
    const path = await report(await snapshot("hostile"));
    await reader.open(path);
    const seen = await reader.text("#findings");
    for (const name of [
      "</script><b>",
      "<img src=x onerror=alert(1)>",
      "<!--<script>@@style@@",
      "\\u{1b}[2J\\u{202e}",
    ]) {
      assert.ok(seen.includes(`in ${name}`), name);
    }
    assert.equal((await reader.texts("img, script")).length, 3);
    for (const control of ["\x1b", "\u202e"]) assert.ok(!(seen + readFileSync(path, "utf8")).includes(control));
  });

  // The rest is about the page's data, which is the same in any browser.
  if (name !== "chromium") return;

  test("every kind of allocator adds up, at its focus and along its run", async () => {
    for (const capture of ["healthy.expandable", "graph_pools", "record_stream", "leak"].map((each) =>
      corpus(`h100/${each}`),
    )) {
      await reader.open(await report(capture), "#axis=events");
      await assertLedgerIs(reader, (await json("explain", capture)).allocators[0]);
      const at = await reader.within(CHART);
      for (const share of [0.15, 0.5, 0.85]) {
        await reader.page.mouse.move(...at(share, 0.02));
        await reader.drawn();
        await assertChartsAgree(reader);
      }
    }
  });

  test("the flame graph holds what cudaMallocAsync and other libraries allocated", async () => {
    for (const capture of ["healthy.async", "driver_bypass"].map((each) => corpus(`h100/${each}`))) {
      const [allocator] = (await json("explain", capture)).allocators;
      await reader.open(await report(capture));
      await assertLedgerIs(reader, allocator);
      assert.ok(
        (await reader.data("#flame .readout")).bytes >= total(allocator.live_sites.map((site) => site.bytes)) * 0.99,
      );
    }
  });

  test("what is too large to keep in full is summarised, says so, and still adds up", async () => {
    await reader.open(await report(await snapshot("blocks")));
    assert.match(await reader.text("#flame .readout"), /in 105,000 blocks/);
    assert.match(await reader.text("#figures"), /summarised/);
    await assertChartsAgree(reader);
    await reader.open(await report(await snapshot("many")), "#view=63");
    assert.equal((await reader.texts("#view option")).length, 64);
    assert.match(await reader.text("#facts"), /device 63/);
    assert.doesNotMatch(await reader.text("#figures"), /summarised/);
    await assertChartsAgree(reader);
    await reader.page.mouse.click(...(await reader.within(CHART))(0.3, 0.5));
    await reader.drawn();
    assert.match(await reader.text("#figures"), /summarised/);
    assert.match(await reader.text("#flame"), /nearest moment kept/);
  });
}

describe("the HTML report", { concurrency: true }, () => {
  for (const name of process.env.BROWSERS?.split(",") ?? BROWSERS)
    describe(name, { concurrency: false }, () => tests(name));
});
