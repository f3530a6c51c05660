// Starts a browser that stays off the network, and uses a page as a reader would.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { pathToFileURL } from "node:url";
import puppeteer from "puppeteer-core";

function onPath(...names) {
  const paths = names.flatMap((name) => process.env.PATH.split(delimiter).map((folder) => join(folder, name)));
  return paths.find(existsSync) ?? assert.fail(`${names.join(" or ")} is not on PATH`);
}

const LAUNCHES = {
  chromium: () => ({
    executablePath: onPath("chromium", "chromium-browser", "google-chrome"),
    args: [
      ...["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"],
      "--host-resolver-rules=MAP * ~NOTFOUND",
      // Chromium refuses to start as root with its sandbox.
      ...(process.getuid?.() === 0 ? ["--no-sandbox"] : []),
    ],
  }),
  firefox: () => ({
    browser: "firefox",
    executablePath: onPath("firefox-esr", "firefox"),
    extraPrefsFirefox: {
      "network.dns.disabled": true,
      "network.captive-portal-service.enabled": false,
      "network.connectivity-service.enabled": false,
      "dom.w3c_touch_events.enabled": 1,
      "general.smoothScroll": false,
    },
  }),
};

export const BROWSERS = Object.keys(LAUNCHES);
export const DESKTOP = { width: 1400, height: 1000 };
export const PHONE = { width: 390, height: 800 };

/** Longer than the page waits before it writes a gesture into the URL. */
const REST_MS = 260;

export class Reader {
  problems = [];

  static async start(name) {
    const reader = new Reader();
    reader.browser = await puppeteer.launch(LAUNCHES[name]());
    reader.page = await reader.browser.newPage();
    await reader.page.setViewport(DESKTOP);
    reader.page.on("console", (message) => reader.problems.push(message.text()));
    reader.page.on("pageerror", (error) => reader.problems.push(error.stack));
    reader.page.on("dialog", (dialog) => reader.problems.push(dialog.message()));
    reader.page.on(
      "request",
      (request) => /^(file|data|about):/.test(request.url()) || reader.problems.push(request.url()),
    );
    return reader;
  }

  async open(path, hash = "") {
    await this.page.goto("about:blank");
    await this.page.goto(pathToFileURL(path) + hash);
    await this.loaded();
  }

  async loaded() {
    await this.page.waitForFunction(() => document.querySelector("#flame [data-box]"), { polling: 25 });
    await this.drawn();
    assert.doesNotMatch(await this.text("main"), /undefined|NaN|null|Infinity|\[object/);
  }

  drawn() {
    return this.page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));
  }

  text(selector) {
    return this.page.$eval(selector, (node) => node.textContent);
  }

  texts(selector) {
    return this.page.$$eval(selector, (nodes) => nodes.map((node) => node.textContent));
  }

  data(selector) {
    return this.page.$eval(selector, (node) =>
      Object.fromEntries(Object.entries(node.dataset).map(([name, value]) => [name, +value])),
    );
  }

  /** The bytes of each category or row in a section, or null where it says unknown. */
  figures(section = "#figures") {
    return this.page.$$eval(`${section} [data-name]`, (rows) =>
      Object.fromEntries(rows.map(({ dataset }) => [dataset.name, dataset.bytes < 0 ? null : +dataset.bytes])),
    );
  }

  /** The fields of the URL once any gesture has come to rest. */
  async url() {
    const hash = await this.page.evaluate(
      (ms) => new Promise((done) => setTimeout(() => done(location.hash), ms)),
      REST_MS,
    );
    return Object.fromEntries(new URLSearchParams(hash.slice(1)));
  }

  /** The ends of the zoom, and its length. */
  async zoom() {
    const [low, high] = ((await this.url()).zoom ?? "").split("_").map(Number);
    return { low, high, length: high - low };
  }

  /** Brings an element into view, and gives a function from shares of its size to pixels. */
  async within(selector) {
    const { x, y, width, height } = await this.page.$eval(selector, (node) => {
      node.scrollIntoView({ block: "nearest" });
      return node.getBoundingClientRect().toJSON();
    });
    return (across, down) => [Math.round(x + across * width), Math.round(y + down * height)];
  }

  async click(selector) {
    await this.page.mouse.click(...(await this.within(selector))(0.5, 0.5));
    await this.drawn();
  }

  pressButton(label) {
    return this.click(`::-p-xpath(//button[.="${label}"])`);
  }

  async keys(...keys) {
    for (const key of keys) await this.page.keyboard.press(key);
    await this.drawn();
  }

  async drag(from, to) {
    const { mouse } = this.page;
    await mouse.move(...from);
    await mouse.down();
    await mouse.move(...to, { steps: 3 });
    await mouse.up();
    await this.drawn();
  }

  /** Each finger is a list of places. All go down, move through theirs, and lift. */
  async touch(...fingers) {
    const touches = [];
    for (const [first] of fingers) touches.push(await this.page.touchscreen.touchStart(...first));
    for (let step = 1; step < fingers[0].length; step++) {
      for (const [index, touch] of touches.entries()) await touch.move(...fingers[index][step]);
      await this.drawn();
    }
    for (const touch of touches) await touch.end();
    await this.drawn();
  }

  async back() {
    await this.page.evaluate(
      () =>
        new Promise((done) => {
          addEventListener("popstate", () => done(), { once: true });
          history.back();
        }),
    );
    await this.drawn();
  }
}
