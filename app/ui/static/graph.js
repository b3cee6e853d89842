// The profiles and their routes. Each box leads to what it counts.
import { address } from "./address.js";
import { h, number } from "./dom.js";
import { BEND, layout, parts } from "./layout.js";

const LINE = 17, NAME_CHARACTERS = 24, LABEL_CHARACTERS = 28;

/** Break a long name into lines, after a separator where there is one. */
const lines = (name) => name.match(new RegExp(`.{1,${NAME_CHARACTERS}}$|.{8,${NAME_CHARACTERS - 1}}[._-]|.{${NAME_CHARACTERS}}`, "g"));
const cut = (text) => (text.length > LABEL_CHARACTERS ? `${text.slice(0, LABEL_CHARACTERS - 1)}…` : text);

function sized(node, groups) {
  const title = lines(node.name), group = groups.find((each) => each.name === node.id);
  const width = Math.max(184, 24 + 9 * Math.max(...title.map((line) => line.length)));
  return { ...node, title, group, width, height: 15 + LINE * (title.length + (group ? 2 : 1)) };
}

function arrow({ hops, isBack, later, detail, label, source, target }) {
  const [{ from, start }] = hops, { to, end } = hops.at(-1);
  const curves = hops.map((hop) => {
    const x = hop.from.x + hop.from.width;
    return `H${x + 8} C${x + BEND / 2} ${hop.start} ${x + BEND / 2} ${hop.end} ${x + BEND} ${hop.end}`;
  });
  const d = `M${from.x + from.width + 1} ${start} ${curves.join(" ")} H${to.x - 1}`;
  return h("g", { "data-route": `${source} ${target}` },
    h("title", detail),
    h(`path.edge.${isBack ? "back" : "forth"}.${later ? "later" : ""}`, { d }),
    h("text.label", { x: to.x - 12, y: end - 5 }, label));
}

const loop = ({ x, y, width, loops }) => loops.length > 0 && h("g",
  h("title", loops.map((edge) => edge.detail).join("\n")),
  h("path.edge.forth", { d: `M${x + width - 14} ${y} v-16 h-26 v15` }),
  h("text.label", { x: x + width - 46, y: y - 6 }, loops[0].label));

const counted = (counts) => Object.entries(counts).filter(([, value]) => value)
  .map(([name, value]) => `${value < 1e4 ? number(value) : value.toLocaleString("en-US", { notation: "compact" })} ${name}`)
  .join(" · ");

function box({ name, detail, title, group, x, y, width, height }) {
  const { done, running, waiting, failed, paused } = group ?? {};
  const line = (row, style, text) => h(`text.${style}`, { x: 12, y: 21 + row * LINE }, text);
  const style = group ? (failed ? "failed" : running ? "running" : "") : "topic";
  const href = failed ? address("failures", null, { profile: name }) : address("topic", group?.topic ?? name);
  return h("svg:a", { href }, h(`g.node.${style}`, { transform: `translate(${x} ${y})` },
    h("title", `${name}: ${detail}`),
    h("rect.box", { width, height, rx: group ? 8 : 18 }),
    title.map((text, row) => line(row, "name", text)),
    line(title.length, "", group ? counted({ done, waiting }) || (failed || running ? "0 done" : "idle") : "topic"),
    line(title.length + 1, "problem", [counted({ failed, running }), paused && "paused"].filter(Boolean).join(" · "))));
}

/** Profiles that no route joins are drawn apart, so that they can fill the width. */
export function graph({ nodes, edges }, groups) {
  const labelled = edges.map((edge) => ({ ...edge, label: cut(edge.label) }));
  return h("div.graphs", parts(nodes.map((node) => sized(node, groups)), labelled).map((part) => {
    const { boxes, arrows, width, height } = layout(...part);
    return h("div.scroll", h("svg.graph", { width, height, role: "group", "aria-label": "Profiles and routes" },
      arrows.map(arrow), boxes.map(loop), boxes.map(box)));
  }));
}
