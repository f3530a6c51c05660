// The what-if table: how the recorded requests fared in replay under each change.

function trials(view) {
  const title = "What if";
  if (!view.trials) {
    const { pid, device } = view.who;
    return card("trials", title, null,
      note("This process was not replayed. To replay it, run ",
        h("code", {}, `ingero-analyze simulate CAPTURE --pid ${pid} --device ${device}`), "."));
  }
  const { unavailable, allocations, matched, runs, caveats } = view.trials;
  if (unavailable) return card("trials", title, null, note(unavailable));

  const change = ({ conf, change, recorded, reason }, before) => [
    change && h("div", {}, change[0].toUpperCase() + change.slice(1), conf && ", with"),
    conf ? h("code", {}, conf) : !change && "Default settings",
    recorded && h("b", {}, " (as recorded)"),
    reason && reason !== before?.reason && note(`${reason[0].toUpperCase()}${reason.slice(1)}.`),
  ];
  const row = (run, index) => [
    badge(OUTCOMES[run.outcome]),
    change(run, runs[index - 1]),
    bytes(run.peak_reserved),
    bytes(run.headroom),
    count(run.retries),
    count(run.driver_calls),
  ];
  return card("trials", title, null,
    note("The job's own requests, replayed through a simulator of PyTorch's allocator. Under the recorded settings, replay put ",
      `${count(matched)} of ${counted(allocations, "allocation")} at their recorded addresses. `,
      "Headroom is what was left at the tightest moment. Marginal promises nothing either way."),
    table(["Outcome", "Change", ">Peak reserved", ">Headroom", ">Retries", ">Driver calls"], runs.map(row)),
    caveats.map((text) => note(text)));
}
