// What concerns the whole capture: the verdict, the findings and how far to trust them.

const badge = ([tone, text]) => h("span", { class: `badge ${tone}` }, text);
const OUTCOMES = { fits: ["good", "✓ Fits"], marginal: ["warn", "≈ Marginal"], fails: ["bad", "✕ Fails"] };
const SEVERITIES = { high: ["bad", "▲ High"], medium: ["warn", "◆ Medium"], low: ["", "● Low"] };
const STATUSES = {
  oom: ["bad", "✕ Failed"],
  warning: ["warn", "◆ Needs attention"],
  healthy: ["good", "✓ Nothing found"],
  empty: ["", "○ No data"],
};

function masthead() {
  const { name, recordings, events, started_unix_ms: started } = page.source;
  const facts = [
    recordings > 1 ? `${name} and ${recordings - 1} more` : name,
    page.synthetic ? "synthetic" : started && `${new Date(started).toISOString().slice(0, 16).replace("T", " ")} UTC`,
    counted(events, "event"),
  ];
  const root = document.documentElement;
  const isDark = () => (root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  const onclick = () => (root.dataset.theme = isDark() ? "light" : "dark");
  return h("header", { class: "masthead row apart" },
    h("p", {}, h("b", {}, "GPU memory report"), facts.filter(Boolean).map((fact) => ` · ${fact}`)),
    h("button", { id: "theme", onclick }, "Light / dark"));
}

function verdict() {
  const { status, headline, reason } = page.verdict;
  const first = page.findings.find((finding) => finding.severity !== "low");
  const request = page.views[0]?.request;
  const place = (title, site) =>
    site && h("div", {}, h("h3", {}, title), h("code", { class: "place" }, site.location));
  const places = [place("Look at", first?.sites[0]), first && note(first.root), place("Failed at", request)];
  const fixes = first?.fixes.slice(0, 2) ?? [];
  return [
    h("div", { class: "verdict" }, badge(STATUSES[status]), h("h1", {}, headline), h("p", { class: "reason" }, reason)),
    h("div", { class: "answers" },
      places.some(Boolean) && h("section", { class: "card flow", "aria-label": "Where to look" }, places),
      fixes.length > 0 && h("section", { class: "card flow", id: "fixes", "aria-label": "What to do" },
        h("h3", {}, "What to do"), fixes.map((each) => fix(each, false)))),
  ];
}

function fix({ text, command, outcome, replay, side_effects, only_settings, remark }, inFull) {
  const tested = outcome ? badge(OUTCOMES[outcome]) : !remark && badge(["", "Not replayed"]);
  return h("div", { class: "fix" },
    !(command && only_settings) && h("p", {}, text),
    command && commandLine(command),
    note(tested, " ", replay),
    inFull && side_effects.length > 0 && note(side_effects.join(" ")));
}

function commandLine(command) {
  const code = h("code", {}, command);
  const copy = async ({ target }) => {
    getSelection().selectAllChildren(code);
    try {
      await navigator.clipboard.writeText(command);
      target.textContent = "Copied";
    } catch {
      target.textContent = "Selected";
    }
  };
  return h("div", { class: "command" }, code, h("button", { onclick: copy }, "Copy"));
}

function findings() {
  if (page.findings.length === 0) return null;
  const site = ({ bytes: size, role, count: times, location, stack }) =>
    h("details", {},
      h("summary", {}, h("code", {}, location),
        h("span", { class: "note" }, ` ${size > 0 ? bytes(size) : ""} ${role}, ×${count(times)}`)),
      stackList(stack));
  const field = (name, value) => value.length > 0 && [h("dt", {}, name), h("dd", {}, value)];
  const finding = (each) =>
    h("details", { class: "finding", open: each.severity === "low" ? null : "" },
      h("summary", {}, badge(SEVERITIES[each.severity]), ` ${each.title} `, h("code", { class: "note" }, each.kind)),
      h("dl", {},
        page.views.length > 1 && field("In", each.label + (each.also ? ` and ${counted(each.also, "other")}` : "")),
        field("Root", each.root),
        field("Effect", each.effect),
        field("Compounding", each.compounding.join(" ")),
        field("Lines", each.sites.map(site)),
        each.fixes.length > 0 && field("Fixes", [h("div", { class: "flow" }, each.fixes.map((one) => fix(one, true)))])));
  const more = page.findings_left_out;
  return card("findings", "Findings", null, page.findings.map(finding),
    more > 0 && note(`${count(more)} more are listed by ingero-analyze explain.`));
}

function peers() {
  if (!page.ranks) return null;
  const { first, failed, peers, next_failure_after_ns: after, differences } = page.ranks;
  const rows = differences.map((each) => [each.what, bytes(each.bytes), bytes(each.peers_median_bytes)]);
  return card("peers", `First to fail: ${first.label}`, null,
    h("p", {}, after === null
      ? `None of its ${counted(peers, "peer")} ran out of memory.`
      : `${failed - 1} of its ${counted(peers, "peer")} failed too, the next one ${duration(after)} later by the nodes' own clocks.`),
    rows.length > 0 && table(["Where it differs", ">It", ">Median of peers"], rows));
}

function caveats() {
  const all = [page.synthetic && "This capture is synthetic: a generator wrote it, and no job ran.", ...page.caveats];
  const items = all.filter(Boolean).map((text) => h("li", {}, text));
  return items.length > 0 && card("caveats", "How far to trust this", null, h("ul", { class: "flow" }, items));
}
