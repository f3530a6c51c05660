// Elements. Strings only ever become text nodes or attribute values.

/**
 * Gives a node attributes and children. Empty ones are skipped, and lists are flattened.
 * @type {<T extends Element>(node: T, attributes: Attributes, children?: Child[]) => T}
 */
export const fill = (node, attributes, children = []) => {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined) node.setAttribute(name, String(value));
  }
  for (const child of children) {
    if (Array.isArray(child)) fill(node, {}, child);
    else if (child) node.append(child);
  }
  return node;
};

/** @type {<K extends keyof HTMLElementTagNameMap>(tag: K, attributes: Attributes, ...children: Child[]) => HTMLElementTagNameMap[K]} */
export const h = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

/** @type {(tag: keyof SVGElementTagNameMap, attributes: Attributes, ...children: Child[]) => SVGElement} */
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(node: Element, ...children: Child[]) => void} */
export const replace = (node, ...children) => {
  node.replaceChildren();
  fill(node, {}, children);
};

/** @param {Child[]} text */
export const note = (...text) => h("p", { class: "note" }, text);

/** @param {string} kind The name of a colour in the style sheet. */
export const swatch = (kind) => h("i", { class: `swatch ${kind}`, style: `background-color: var(--${kind})` });

/** @param {Child[]} entries */
export const key = (...entries) =>
  h(
    "p",
    { class: "row key" },
    entries.map((entry) => entry && h("span", {}, entry)),
  );

/** @type {(id: string, title: string, controls: Child, ...body: Child[]) => HTMLElement} */
export const card = (id, title, controls, ...body) =>
  h(
    "section",
    { class: "card flow", id, "aria-label": title },
    h("div", { class: "row apart" }, h("h2", {}, title), controls),
    body,
  );

/**
 * A title that begins with ">" heads a column of numbers.
 * @type {(titles: string[], rows: Child[][]) => HTMLElement}
 */
export const table = (titles, rows) => {
  const aligned = titles.map((title) => ({ class: title.startsWith(">") ? "number" : null }));
  const head = titles.map((title, column) => h("th", aligned[column], title.replace(/^>/, "")));
  const body = rows.map((row) =>
    h(
      "tr",
      {},
      row.map((cell, column) => h("td", aligned[column], cell)),
    ),
  );
  return h("div", { class: "wide" }, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
};

/** @type {(label: Child, onclick: () => void, attributes?: Attributes) => HTMLButtonElement} */
export const button = (label, onclick, attributes = {}) =>
  h("button", { type: "button", onclick, ...attributes }, label);

/** @type {(group: Element, pressed: number) => void} */
export const press = (group, pressed) => {
  for (const [index, each] of [...group.children].entries()) fill(each, { "aria-pressed": index === pressed });
};

/**
 * Buttons of which one is pressed.
 * @type {(label: string, names: string[], choose: (index: number) => void) => HTMLElement}
 */
export const choices = (label, names, choose) => {
  const group = h("div", { class: "choices", role: "group", "aria-label": label });
  const chosen = (/** @type {number} */ index) => {
    press(group, index);
    choose(index);
  };
  fill(
    group,
    {},
    names.map((name, index) => button(name, () => chosen(index))),
  );
  press(group, 0);
  return group;
};

/**
 * Calls `draw` once a node has a width, and again whenever that changes.
 * @type {(node: Element, draw: (width: number) => void) => void}
 */
export const onWidth = (node, draw) => {
  let known = 0;
  const observer = new ResizeObserver(([{ contentRect }]) => {
    const width = Math.floor(contentRect.width);
    if (width === known || width === 0) return;
    known = width;
    // Drawing changes heights, which an observer may not do while it is being told of a change.
    requestAnimationFrame(() => draw(width));
  });
  observer.observe(node);
};

/**
 * Runs the action for the key that was pressed. With Shift it is asked to go ten times as far.
 * @type {(node: HTMLElement, actions: Record<string, (times: number) => void>) => void}
 */
export const onKeys = (node, actions) =>
  node.addEventListener("keydown", (event) => {
    if (event.altKey || event.ctrlKey || event.metaKey || !actions[event.key]) return;
    event.preventDefault();
    actions[event.key](event.shiftKey && event.key.startsWith("Arrow") ? 10 : 1);
  });

/** @type {(label: string, ...layers: Child[]) => HTMLElement} */
export const plot = (label, ...layers) =>
  h("div", { class: "plot", role: "application", tabindex: 0, "aria-label": label }, layers);

/** @type {(node: Element, event: MouseEvent) => Pair} */
export const pointerIn = (node, event) => {
  const { left, top } = node.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
};
