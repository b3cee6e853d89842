// A layered layout, from left to right. An arrow that passes a column gets a lane of its own there, and each
// arrow its own point on a box, so that none runs behind a box or along another.

export const BEND = 56;
const PORT = 20, LANE = 10, SPACE = 16, LOOP = 22, CHARACTER = 6.8;

/** Split a graph into its connected parts. */
export function parts(nodes, edges) {
  const found = [], seen = new Set();
  for (const node of nodes) {
    if (seen.has(node.id)) continue;
    const ids = new Set([node.id]);
    for (const id of ids) {
      for (const edge of edges) if (edge.source === id || edge.target === id) ids.add(edge.source).add(edge.target);
    }
    ids.forEach((id) => seen.add(id));
    found.push([nodes.filter((each) => ids.has(each.id)), edges.filter((edge) => ids.has(edge.source))]);
  }
  return found;
}

/** Put each box one column past its farthest caller. A route that closes a cycle does not count. */
function boxesInOrder(nodes, edges) {
  const order = [], seen = new Set();
  const visit = (node) => {
    if (seen.has(node.id)) return;
    seen.add(node.id);
    for (const edge of edges.filter((each) => each.source === node.id).reverse()) visit(nodes.find((each) => each.id === edge.target));
    order.unshift(node);
  };
  [...nodes.filter((node) => !edges.some((edge) => edge.target === node.id)).reverse(), ...nodes].forEach(visit);
  const boxes = new Map();
  for (const node of order) {
    const callers = edges.filter((edge) => edge.target === node.id && boxes.has(edge.source));
    const column = Math.max(-1, ...callers.map((edge) => boxes.get(edge.source).column)) + 1;
    boxes.set(node.id, { ...node, column, left: [], right: [], loops: [] });
  }
  return boxes;
}

/** Cut an arrow into hops from one column to the next, with a lane in each column between its ends. */
function hopsOf(edge, boxes, lanes) {
  const [first, last] = [boxes.get(edge.source), boxes.get(edge.target)].sort((a, b) => a.column - b.column);
  const stops = [first];
  for (let column = first.column + 1; column < last.column; column++) {
    lanes.push({ column, width: 0, height: LANE, left: [], right: [], loops: [] });
    stops.push(lanes.at(-1));
  }
  stops.push(last);
  return stops.slice(1).map((to, index) => {
    const hop = { from: stops[index], to, label: to === last ? edge.label : "" };
    hop.from.right.push(hop);
    to.left.push(hop);
    return hop;
  });
}

const middle = (item) => item.y + item.height / 2;

/** Stack a column's boxes and lanes, each as near as it can be to where its arrows come from. */
function stack(column) {
  const wish = (item) => item.left.reduce((sum, hop) => sum + middle(hop.from), 0) / (item.left.length || 1);
  let bottom = 2;
  for (const item of column.sort((a, b) => wish(a) - wish(b))) {
    if (item.id) item.height = Math.max(item.height, PORT * Math.max(item.left.length, item.right.length) + 8);
    item.y = Math.max(bottom + (item.loops.length > 0 ? LOOP : 0), wish(item) - item.height / 2);
    bottom = item.y + item.height + SPACE;
  }
}

/** Spread the hops over one side of a box, in the order of their other ends. */
function attach(item, hops, otherEnd, name) {
  hops.sort((a, b) => middle(a[otherEnd]) - middle(b[otherEnd]))
    .forEach((hop, index) => (hop[name] = middle(item) + PORT * (index - (hops.length - 1) / 2)));
}

/** Place nodes, which have a width and a height. Gives the boxes, the arrows with their hops, and the size. */
export function layout(nodes, edges) {
  const boxes = boxesInOrder(nodes, edges), lanes = [], arrows = [];
  for (const edge of edges) {
    if (edge.source === edge.target) boxes.get(edge.source).loops.push(edge);
    else arrows.push({ ...edge, hops: hopsOf(edge, boxes, lanes), isBack: boxes.get(edge.source).column > boxes.get(edge.target).column });
  }
  const items = [...boxes.values(), ...lanes];
  let x = 2;
  for (const [number, column] of Object.entries(Object.groupBy(items, (item) => item.column))) {
    const labels = column.flatMap((item) => item.left.map((hop) => hop.label.length));
    if (number > 0) x += BEND + 20 + CHARACTER * Math.max(...labels);
    const width = Math.max(...column.map((item) => item.width));
    stack(column);
    column.forEach((item) => Object.assign(item, { x, width }));
    x += width;
  }
  for (const item of items) {
    attach(item, item.left, "from", "end");
    attach(item, item.right, "to", "start");
  }
  return { boxes: [...boxes.values()], arrows, width: x + 2, height: Math.max(...items.map((item) => item.y + item.height)) + 2 };
}
