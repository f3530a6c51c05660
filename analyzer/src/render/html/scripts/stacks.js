// Reads the table of stacks, and shows one.

const UNRECORDED = -1;

// Innermost first.
function framesOf(stack) {
  if (stack < 0) return [];
  const { strings, frames, nodes, stacks } = page.stacks;
  const [innermost, blamed] = stacks[stack];
  const found = [];
  for (let node = innermost; node !== null; node = nodes[node][0]) {
    const id = nodes[node][1];
    const [file, line, name, library] = frames[id];
    found.push({ id, file: strings[file], line, name: strings[name], library, blamed: found.length === blamed });
  }
  return found;
}

const shortPlace = (frame) => `${frame.file.split(/[/\\]/).pop()}:${frame.line}`;

// Runs of library frames fold away, unless the stack has nothing else.
function stackList(stack) {
  const frames = framesOf(stack);
  if (frames.length === 0) {
    return note(stack === UNRECORDED ? "No stack was recorded." : "Its stack was left out to keep this page small.");
  }
  const foldable = frames.some((frame) => !frame.library);
  const runs = [];
  for (const frame of frames) {
    const folds = foldable && frame.library && !frame.blamed;
    if (folds && runs.at(-1)?.folds) runs.at(-1).frames.push(frame);
    else runs.push({ folds, frames: [frame] });
  }
  const line = (tag, frame) =>
    h(tag, { class: frame.blamed ? "blamed" : frame.library ? "quiet" : null, title: frame.file },
      `${shortPlace(frame)} in ${frame.name}`);
  const item = ({ frames }) =>
    frames.length === 1
      ? line("li", frames[0])
      : h("li", { class: "quiet" },
          h("details", {}, h("summary", {}, counted(frames.length, "library frame")), frames.map((frame) => line("div", frame))));
  return h("ol", { class: "stack", "aria-label": "Stack, innermost first" }, runs.map(item));
}
