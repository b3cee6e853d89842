// The profiles and their routes, laid out in columns from left to right.
import { h, number } from "./dom.js";

const WIDTH = 176, HEIGHT = 66, ACROSS = 304, DOWN = 84, MARGIN = 4;

const cut = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

/** Each node goes one column past its farthest caller. A route that closes a cycle does not count. */
function place(nodes, edges) {
  const order = [], seen = new Set();
  const visit = (id) => {
    if (seen.has(id)) return;
    seen.add(id);
    edges.filter((edge) => edge.source === id).reverse().forEach((edge) => visit(edge.target));
    order.unshift(id);
  };
  const roots = nodes.filter((node) => !edges.some((edge) => edge.target === node.id));
  [...roots.reverse(), ...nodes].forEach((node) => visit(node.id));

  const places = new Map(), heights = [];
  for (const id of order) {
    const callers = edges.filter((edge) => edge.target === id && places.has(edge.source))
      .map((edge) => places.get(edge.source));
    const column = Math.max(-1, ...callers.map((caller) => caller.column)) + 1;
    const level = callers.length ? Math.min(...callers.map((caller) => caller.row)) : Math.max(0, ...heights.filter(Boolean));
    // A route that passes over a column needs that row of it free.
    const passed = heights.slice(Math.min(column, ...callers.map((caller) => caller.column + 1)), column + 1);
    const row = Math.max(level, ...passed.filter(Boolean));
    heights[column] = row + 1;
    places.set(id, { column, row, x: MARGIN + column * ACROSS, y: MARGIN + row * DOWN });
  }
  return places;
}

function arrow(edge, from, to, nth) {
  const x1 = from.x + WIDTH, y1 = from.y + HEIGHT / 2, x2 = to.x - 2, y2 = to.y + HEIGHT / 2 + nth * 18;
  const forward = to.column > from.column, below = Math.max(from.y, to.y) + HEIGHT + 9;
  const path = forward
    ? `M${x1} ${y1} C${x1 + 30} ${y1} ${x1 + 8} ${y2} ${x1 + 40} ${y2} H${x2}`
    : `M${x1 - 24} ${from.y + HEIGHT} V${below} H${to.x + 24} V${to.y + HEIGHT + 2}`;
  return h("g",
    h("title", edge.detail),
    h(`path.edge.${edge.later ? "later" : ""}`, { d: path }),
    forward && h("text.label", { x: x2 - 10, y: y2 - 6 }, cut(edge.label, 15)));
}

function box(node, { x, y }) {
  const { done = 0, running = 0, waiting = 0, failed = 0 } = node.counts ?? {};
  const line = (row, style, text) => h(`text.${style}`, { x: 12, y: 21 + row * 17 }, text);
  const parts = (counts) => Object.entries(counts).filter(([, value]) => value)
    .map(([name, value]) => `${value < 1e5 ? number(value) : value.toLocaleString("en-US", { notation: "compact" })} ${name}`)
    .join(" · ");
  const style = node.counts ? (failed ? "failed" : running ? "running" : "") : "topic";
  return h(`g.node.${style}`, { transform: `translate(${x} ${y})` },
    h("title", `${node.name}: ${node.detail}`),
    h("rect.box", { width: WIDTH, height: HEIGHT, rx: node.counts ? 8 : 18 }),
    line(0, "name", cut(node.name, 17)),
    line(1, "", node.counts ? parts({ done, waiting }) || (failed || running ? "0 done" : "idle") : "topic"),
    line(2, "problem", parts({ failed, running })));
}

export function graph(nodes, edges) {
  const places = place(nodes, edges), all = [...places.values()];
  const width = Math.max(0, ...all.map(({ x }) => x)) + WIDTH + MARGIN;
  const height = Math.max(0, ...all.map(({ y }) => y)) + HEIGHT + 12;
  const earlier = (edge, index) =>
    edges.slice(0, index).filter((other) => other.target === edge.target && other.label !== edge.label).length;
  return h("div.scroll", h("svg.graph", { width, height, role: "img", "aria-label": "Profiles and routes" },
    h("marker", { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" },
      h("path", { d: "M0 0 8 4 0 8z" })),
    edges.map((edge, index) => arrow(edge, places.get(edge.source), places.get(edge.target), Math.min(1, earlier(edge, index)))),
    nodes.map((node) => box(node, places.get(node.id)))));
}
