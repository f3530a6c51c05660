// Puts the page together, and swaps the middle of it when another process or device is chosen.

const main = document.querySelector("main");
const charts = h("div", {});
const facts = h("p", { class: "quiet" });
const fitPlots = () => charts.querySelectorAll(".plot").forEach((node) => node.fit());

function showView(view) {
  const map = segmentMap(view);
  replace(charts, ledger(view, (events) => map.goTo?.(events)), map, flameGraph(view), latency(view), trials(view));
  const all = [
    page.views.length === 1 && view.who.label,
    view.gpu,
    view.torch && `PyTorch ${view.torch}`,
    view.peak_allocated !== null && `peak allocated ${bytes(view.peak_allocated)}`,
    `peak reserved ${bytes(view.peak_reserved)}`,
  ];
  replace(facts, all.filter(Boolean).join(" · "));
  fitPlots();
}

function picker() {
  const option = (view) =>
    h("option", { value: page.views.indexOf(view), selected: view === page.views[0] ? "" : null },
      view.who.label, view.process && ` (${view.process})`, view.request && " ✕ failed");
  const select = h("select", { id: "view", "aria-label": "Showing process and device", onchange: () => showView(page.views[select.value]) },
    [...page.views].sort((a, b) => a.index - b.index).map(option));
  return h("div", { class: "picker row apart" },
    page.views.length > 1 && h("label", {}, "Showing", select),
    facts,
    page.views_left_out > 0 && note(`${count(page.views_left_out)} more are not in this page. Make a report with --pid to see one.`));
}

replace(main, masthead(), verdict(),
  page.views.length > 0 && h("div", {}, picker(), charts),
  peers(), findings(), caveats(),
  h("footer", { class: "note" }, `Made by ingero-analyze ${page.source.version}. This file is complete in itself, and loads nothing.`));
if (page.views.length > 0) showView(page.views[0]);
addEventListener("resize", fitPlots);
matchMedia("print").addEventListener("change", fitPlots);
