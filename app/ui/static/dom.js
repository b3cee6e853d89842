// Elements are built from nodes and never from markup, so data can only ever be text.

const SVG = new Set(["svg", "g", "rect", "path", "text", "title", "svg:a"]);

// Control characters and direction overrides would hide or reorder what a token says.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
export const visible = (text) =>
  String(text).replace(HIDDEN, (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`);
export const sentence = (text) => visible(text[0].toUpperCase() + text.slice(1));

/** Text whose control characters are marked, so that they differ from an escape that was typed. */
export const verbatim = (text) =>
  text.split(new RegExp(`(${HIDDEN.source}+)`)).map((piece, index) => (index % 2 ? h("span.escape", piece) : piece));

/** h("td.number", {title: "…"}, child, …). Children that are null or false are left out. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = SVG.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.replace("svg:", ""))
    : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  if (children[0]?.constructor === Object) {
    for (const [key, value] of Object.entries(children.shift())) {
      if (key.startsWith("on")) element[key] = value;
      else element.setAttribute(key, value);
    }
  }
  for (const child of children.flat(Infinity)) {
    if (child != null && child !== false && child !== "") element.append(child instanceof Node ? child : visible(child));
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
    else if (current.nodeName !== "FORM") { // which keeps what is being typed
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
export const quiet = (...text) => h("span.quiet", text);
export const heading = (title, ...beside) => h("div.row", h("h2", title), beside);
export const listed = (items) => items.flatMap((item, index) => (index ? [", ", item] : [item]));
export const seconds = (moment) => Date.parse(moment) / 1000;
export const state = (name, text = name) => h(`span.state.${name}`, text);

export function duration(seconds) {
  if (seconds > 0 && seconds < 1) return `${number(1000 * seconds)} ms`;
  if (seconds < 90) return `${number(Math.max(0, seconds))} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  return seconds < 172800 ? `${number(seconds / 3600)} h` : `${number(seconds / 86400)} days`;
}

/** A time, given as ISO text or in seconds, in the browser's zone. */
export function time(given) {
  const moment = new Date(typeof given === "number" ? given * 1000 : given ?? NaN);
  if (Number.isNaN(moment.valueOf())) return "";
  const today = moment.toDateString() === new Date().toDateString();
  const text = moment.toLocaleString("sv-SE"); // the locale that writes 2026-01-31 14:05:00
  return h("time", { title: moment.toISOString() }, today ? text.slice(-8) : text);
}

/** Columns are [heading, cell of a row, class]. On a phone each row becomes a block, with the headings in it. */
export function table(rows, columns) {
  const head = h("tr", columns.map(([heading, , style = ""]) => h(`th.${style}`, heading)));
  const body = rows.map((row) => h("tr", columns.map(([heading, cell, style = ""]) => h(`td.${style}`, { "data-label": heading }, cell(row)))));
  return h("div.scroll", h("table", h("thead", head), h("tbody", body)));
}

export const facts = (pairs) =>
  h("dl", pairs.filter(([, value]) => value != null && value !== false).map(([name, value]) => [h("dt", name), h("dd", value)]));
