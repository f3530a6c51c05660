// What concerns the whole capture: the verdict, the findings and how far to trust them.

import { currentTheme } from "./canvas.js";
import { page } from "./data.js";
import { button, card, h, note, table } from "./dom.js";
import { bytes, count, counted, duration } from "./numbers.js";
import { stackList } from "./stacks.js";
import { redrawSoon } from "./state.js";

const badge = (/** @type {string[]} */ [tone, text]) => h("span", { class: `badge ${tone}` }, text);
const OUTCOMES = { fits: ["good", "✓ Fits"], marginal: ["warn", "≈ Marginal"], fails: ["bad", "✕ Fails"] };
const SEVERITIES = { high: ["bad", "▲ High"], medium: ["warn", "◆ Medium"], low: ["", "● Low"] };
const STATUSES = {
  oom: ["bad", "✕ Failed"],
  warning: ["warn", "◆ Needs attention"],
  healthy: ["good", "✓ Nothing found"],
  inconclusive: ["", "? Not known"],
  empty: ["", "○ No data"],
};

/** @param {Outcome} outcome */
export const outcomeBadge = (outcome) => badge(OUTCOMES[outcome]);

export function masthead() {
  const { name, recordings, events, started_unix_ms: started } = page.source;
  const facts = [
    recordings > 1 ? `${name} and ${recordings - 1} more` : name,
    page.synthetic ? "synthetic" : started && `${new Date(started).toISOString().slice(0, 16).replace("T", " ")} UTC`,
    counted(events, "event"),
  ];
  function switchTheme() {
    document.documentElement.dataset.theme = currentTheme() === "dark" ? "light" : "dark";
    redrawSoon();
  }
  return h(
    "header",
    { class: "masthead row apart" },
    h(
      "p",
      {},
      h("b", {}, "GPU memory report"),
      facts.filter(Boolean).map((fact) => ` · ${fact}`),
    ),
    button("Light / dark", switchTheme, { id: "theme" }),
  );
}

export function verdict() {
  const { status, headline, reason, conclusive } = page.verdict;
  const first = page.findings.find((finding) => finding.severity !== "low");
  const request = page.views[0]?.request;
  /** @type {(title: string, site: Site | null | undefined) => Child} */
  const place = (title, site) => site && h("div", {}, h("h3", {}, title), h("code", { class: "place" }, site.location));
  const isWhereItFailed = request && request.location === first?.sites[0]?.location;
  const places = [
    place(isWhereItFailed ? "Look at the line that failed" : "Look at", first?.sites[0]),
    first && note(first.root),
    !isWhereItFailed && place("Failed at", request),
  ];
  const fixes = first?.fixes.slice(0, 2) ?? [];
  return [
    h(
      "div",
      { class: "verdict" },
      badge(STATUSES[status === "healthy" && !conclusive ? "inconclusive" : status]),
      h("h1", {}, headline),
      h("p", { class: "reason" }, reason),
    ),
    h(
      "div",
      { class: "answers" },
      places.some(Boolean) && h("section", { class: "card flow", "aria-label": "Where to look" }, places),
      fixes.length > 0 &&
        h(
          "section",
          { class: "card flow", id: "fixes", "aria-label": "What to do" },
          h("h3", {}, "What to do"),
          fixes.map((each) => fix(each, false)),
        ),
    ),
  ];
}

/**
 * @param {Fix} fix
 * @param {boolean} inFull
 */
function fix({ text, command, outcome, replay, side_effects, only_settings, remark }, inFull) {
  const tested = outcome ? outcomeBadge(outcome) : !remark && badge(["", "Not replayed"]);
  return h(
    "div",
    { class: "fix" },
    !(command && only_settings) && h("p", {}, text),
    command && commandLine(command),
    note(tested, " ", replay),
    inFull && side_effects.length > 0 && note(side_effects.join(" ")),
  );
}

/** @param {string} command */
function commandLine(command) {
  const code = h("code", {}, command);
  const copy = button("Copy", async () => {
    getSelection()?.selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(command);
      copy.textContent = "Copied";
    } catch {
      copy.textContent = "Selected";
    }
  });
  return h("div", { class: "command" }, code, copy);
}

export function findings() {
  if (page.findings.length === 0) return null;
  const site = (/** @type {Site} */ { bytes: size, role, count: times, location, stack }) =>
    h(
      "details",
      {},
      h(
        "summary",
        {},
        h("code", {}, location),
        h("span", { class: "note" }, ` ${size > 0 ? bytes(size) : ""} ${role}, ×${count(times)}`),
      ),
      stackList(stack),
    );
  /** @type {(name: string, value: string | Child[]) => Child} */
  const field = (name, value) => value.length > 0 && [h("dt", {}, name), h("dd", {}, value)];
  const finding = (/** @type {Finding} */ each) =>
    h(
      "details",
      { class: "finding", open: each.severity === "low" ? null : "" },
      h("summary", {}, badge(SEVERITIES[each.severity]), ` ${each.title} `, h("code", { class: "note" }, each.kind)),
      h(
        "dl",
        {},
        page.views.length > 1 && field("In", each.label + (each.also ? ` and ${counted(each.also, "other")}` : "")),
        field("Root", each.root),
        field("Effect", each.effect),
        field("Compounding", each.compounding.join(" ")),
        field("Lines", each.sites.map(site)),
        each.fixes.length > 0 &&
          field("Fixes", [
            h(
              "div",
              { class: "flow" },
              each.fixes.map((one) => fix(one, true)),
            ),
          ]),
      ),
    );
  const more = page.findings_left_out;
  return card(
    "findings",
    "Findings",
    null,
    page.findings.map(finding),
    more > 0 && note(`ingero-analyze explain lists ${counted(more, "more finding")}.`),
  );
}

export function peers() {
  if (!page.ranks) return null;
  const { first, failed, peers, peers_at_same_step: inStep, next_failure_after_ns: after, differences } = page.ranks;
  const rows = differences.map((each) => [each.what, bytes(each.bytes), bytes(each.peers_median_bytes)]);
  const [all, own] = peers === 1 ? ["Its peer is", "its"] : ["Its peers are", "their"];
  const moments =
    inStep === peers
      ? `${all} shown at the same point of the same step.`
      : inStep === 0
        ? `${all} shown at ${own} own OOM or peak, which is another moment.`
        : `Of its peers, ${count(inStep)} ${inStep === 1 ? "is" : "are"} shown at the same point of the same step, and the rest at their own OOM or peak.`;
  return card(
    "peers",
    `First to fail: ${first.label}`,
    null,
    h(
      "p",
      {},
      after === null
        ? peers === 1
          ? "Its peer did not run out of memory."
          : `None of its ${count(peers)} peers ran out of memory.`
        : `${peers === 1 ? "Its peer failed too," : `${failed - 1} of its ${count(peers)} peers failed too, the next one`} ${duration(after)} later by the nodes' own clocks.`,
    ),
    note(`It is shown at its OOM. ${moments}`),
    rows.length > 0 && table(["Where it differs", ">It", peers === 1 ? ">Its peer" : ">Median of peers"], rows),
  );
}

export function caveats() {
  const all = [page.synthetic && "This capture is synthetic: a generator wrote it, and no job ran.", ...page.caveats];
  const items = all.filter(Boolean).map((text) => h("li", {}, text));
  return items.length > 0 && card("caveats", "How far to trust this", null, h("ul", { class: "flow" }, items));
}
