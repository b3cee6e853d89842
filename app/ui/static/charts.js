// Progress bars, token strips and the throughput chart. All stretch to the width that they are given.
import { count, h, number, state, time } from "./dom.js";

export const STATES = ["done", "skipped", "cancelled", "failed", "running", "waiting"];

const stretched = (style, width, label, ...shapes) =>
  h(`svg.${style}`, { viewBox: `0 0 ${width} 100`, preserveAspectRatio: "none", role: "img", "aria-label": label }, shapes);
const fill = (name, x, width, tip, height = 100) =>
  h(`rect.fill.${name}`, { x, width, y: 100 - height, height }, h("title", tip));
const present = (counts) => STATES.filter((name) => counts[name] > 0);
const describe = (counts) => present(counts).map((name) => `${number(counts[name])} ${name}`).join(", ");

const total = (counts) => present(counts).reduce((sum, name) => sum + counts[name], 0);

/** `leads` gives the address for the count of a state, if it has one. */
export const legend = (counts, leads) => h("div.legend", present(counts).map((name) => {
  const label = state(name, `${number(counts[name])} ${name}`), href = leads(name);
  return href ? h("a", { href }, label) : label;
}));

export function bar(counts) {
  // One failure among a million jobs must still show.
  const widths = present(counts).map((name) => [name, Math.max(counts[name], total(counts) / 100)]);
  let x = 0;
  const shapes = widths.map(([name, width]) => fill(name, (x += width) - width, width, describe(counts)));
  return stretched("bar", x || 1, describe(counts), shapes);
}

/** A cell stands for the calls from `first` to `last`, and takes the colour that most needs attention. */
export function strip(cells, leads) {
  const gap = Math.min(0.15, cells.length / 300);
  return stretched("strip", cells.length - gap || 1, "The state of each call", cells.map((cell, index) => {
    const name = ["failed", "running", "skipped", "waiting", "cancelled", "done"].find((each) => cell.counts[each] > 0);
    const calls = cell.first === cell.last ? `call ${number(cell.first)}` : `calls ${number(cell.first)} to ${number(cell.last)}`;
    const tip = `${calls}: ${describe(cell.counts)}`;
    // Behind one held lane, the other lanes' progress still shows.
    const done = ["waiting", "cancelled"].includes(name) && (100 * cell.counts.done) / total(cell.counts);
    return h("svg:a", { href: leads(cell.first, cell.last)(name), tabindex: name === "failed" ? 0 : -1 },
      fill(name ?? "waiting", index, 1 - gap, tip), done > 0 && fill("done", index, 1 - gap, tip, done));
  }));
}

/** Points are [time, jobs]. Gives the chart and its peak. */
export function throughput(points) {
  const peak = Math.max(0, ...points.map(([, jobs]) => jobs));
  const bars = points.map(([at, jobs], index) =>
    fill("running", index, 0.8, `${time(at).textContent}: ${count(jobs, "job")}`, jobs && Math.max(1.5, (100 * jobs) / peak)));
  return [stretched("chart", points.length, "Jobs finished each minute", bars), peak];
}
