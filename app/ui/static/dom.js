// Elements are built from nodes and never from markup, so data can only ever be text.

const SVG = new Set(["svg", "g", "rect", "path", "text", "title", "marker"]);

// Control characters and direction overrides would hide or reorder what a token says.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
export const visible = (text) =>
  String(text).replace(HIDDEN, (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** h("td.number", {title: "…"}, child, …). Children that are null or false are left out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    for (const [key, value] of Object.entries(children.shift())) {
      if (key === "onclick") element.onclick = value;
      else element.setAttribute(key, value);
    }
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false) element.append(child instanceof Node ? child : visible(child));
  }
  return element;
}

/** Make `old`'s children like `fresh`'s in place, which keeps focus, selection and scrolling. */
export function patch(old, fresh) {
  const wanted = [...fresh.childNodes];
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
  wanted.forEach((node, index) => {
    const current = old.childNodes[index];
    if (!current) old.append(node);
    // Under another data-id it is another thing: a click that began on the old one must not reach it.
    else if (current.nodeName !== node.nodeName || current.dataset?.id !== node.dataset?.id) current.replaceWith(node);
    else if (node instanceof Text) current.data === node.data || (current.data = node.data);
    else {
      for (const name of current.getAttributeNames()) {
        if (name !== "open" && !node.hasAttribute(name)) current.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) {
        if (name !== "open" && current.getAttribute(name) !== value) current.setAttribute(name, value);
      }
      current.onclick = node.onclick;
      patch(current, node);
    }
  });
}

export const number = (value) => value.toLocaleString("en-US", { maximumFractionDigits: value < 10 ? 1 : 0 });
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const link = (kind, name, text = name) => h("a", { href: `#/${kind}/${encodeURIComponent(name)}` }, text);
export const state = (name, text = name) => h(`span.state.${name}`, text);

export function duration(seconds) {
  if (seconds < 90) return `${number(Math.max(0, seconds))} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${number(seconds / 3600)} h` : `${number(seconds / 86400)} days`;
}

export function time(seconds) {
  const moment = new Date(seconds * 1000);
  if (Number.isNaN(moment.valueOf())) return "";
  const today = moment.toDateString() === new Date().toDateString();
  const text = moment.toLocaleString("sv-SE"); // the locale that writes 2026-01-31 14:05:00
  return h("time", { title: moment.toISOString() }, today ? text.slice(-8) : text);
}

/** Columns are [heading, cell of a row, class]. */
export function table(rows, columns) {
  const head = h("tr", columns.map(([heading, , style = ""]) => h(`th.${style}`, heading)));
  const body = rows.map((row) => h("tr", columns.map(([, cell, style = ""]) => h(`td.${style}`, cell(row)))));
  return h("div.scroll", h("table", h("thead", head), h("tbody", body)));
}

export const facts = (pairs) =>
  h("dl", pairs.filter(([, value]) => value != null && value !== false).map(([name, value]) => [h("dt", name), h("dd", value)]));
