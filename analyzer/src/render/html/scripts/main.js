// Puts the page together, and swaps the middle of it when another process or device is chosen.

import { changesCard } from "./changes.js";
import { page } from "./data.js";
import { difference } from "./difference.js";
import { h, note, replace } from "./dom.js";
import { flameGraph } from "./flame.js";
import { details, figures } from "./inspector.js";
import { latency } from "./latency.js";
import { segmentMap } from "./map.js";
import { bytes, counted } from "./numbers.js";
import { openRun } from "./run.js";
import { sizesCard } from "./sizes.js";
import { choose, onChange, redrawSoon, state, whenChanged } from "./state.js";
import { caveats, findings, masthead, peers, verdict } from "./summary.js";
import { timeline } from "./timeline/timeline.js";
import { viewportOf } from "./timeline/viewport.js";
import { trialsCard } from "./trials.js";

const [explorer, replays, latencies] = [h("div", { class: "explorer" }), h("div", {}), h("div", {})];
const viewFacts = h("p", { class: "quiet", id: "facts" });
const shownView = () => page.views.find((view) => view.index === state.view) ?? page.views[0];

// Autocomplete would put back the browser's idea of the choice, which the URL already holds.
const viewPicker = h(
  "select",
  {
    id: "view",
    autocomplete: "off",
    onchange: () =>
      choose({ view: +viewPicker.value, axis: null, zoom: null, memory: null, at: null, tensor: null, block: null }),
  },
  page.views
    .toSorted((a, b) => a.index - b.index)
    .map(({ index, who, process, request }) =>
      h("option", { value: index }, who.label, process && ` (${process})`, request && " ✕ failed"),
    ),
);

const partsOfView = whenChanged(() => {
  const view = shownView();
  const run = openRun(page.views.indexOf(view));
  const viewport = viewportOf(run);
  const [chart, trials] = [timeline(run, viewport), trialsCard(run, viewport)];
  const [atCursor, chosen, map, flame] = [figures(run), details(run, chart.zoomTo), segmentMap(run), flameGraph(run)];
  replace(explorer, chart.node, h("aside", {}, atCursor.node, chosen.node), map.node, flame.node);
  replace(replays, changesCard(run), trials.node);
  replace(latencies, latency(view));
  const facts = [
    view.who.label,
    view.gpu,
    view.torch && `PyTorch ${view.torch}`,
    view.peak_allocated !== null && `peak allocated ${bytes(view.peak_allocated)}`,
    `peak reserved ${bytes(view.peak_reserved)}`,
  ];
  viewFacts.textContent = facts.filter(Boolean).join(" · ");
  viewPicker.value = String(view.index);
  return [chart, atCursor, chosen, map, flame, trials];
});

const leftOut = page.views_left_out;
document.body.prepend(
  h(
    "main",
    {},
    masthead(),
    verdict(),
    difference(),
    sizesCard(),
    page.views.length > 0 && [
      h(
        "div",
        { class: "picker row apart" },
        page.views.length > 1 && h("label", {}, "Showing", viewPicker),
        viewFacts,
        leftOut > 0 &&
          note(`This page leaves out ${counted(leftOut, "more allocator")}. Make a report with --pid to see one.`),
      ),
      explorer,
      replays,
    ],
    peers(),
    findings(),
    latencies,
    caveats(),
    h(
      "footer",
      { class: "note" },
      `Made by ingero-analyze ${page.source.version}. This file is complete in itself, and loads nothing.`,
    ),
  ),
);

if (page.views.length > 0) {
  onChange(() => {
    for (const part of partsOfView(shownView())) part.update();
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redrawSoon);
  redrawSoon();
}
