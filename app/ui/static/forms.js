// Filters, which live in the address, and the links from one page of a list to the next.
import { changed, current } from "./address.js";
import { h, quiet } from "./dom.js";

export const textField = (label, name, filters, options = {}) =>
  h("label.grow", label, h("input", { name, value: filters[name] ?? "", autocomplete: "off", ...options }));

export function choiceField(label, name, filters, choices, none = "any") {
  const all = [...new Set([...choices, filters[name]].filter(Boolean))];
  return h("label", label, h("select", { name },
    none && h("option", { value: "" }, none),
    all.map((each) => h("option", each === filters[name] ? { selected: "" } : {}, each))));
}

/** It is shown in the browser's zone, and kept in UTC. */
export function timeField(label, name, filters) {
  const moment = new Date(filters[name] ?? NaN), offset = moment.getTimezoneOffset() * 60_000;
  const value = Number.isNaN(moment.valueOf()) ? "" : new Date(moment - offset).toISOString().slice(0, -1);
  return h("label", label, h("input", { name, type: "datetime-local", step: 1, value }));
}

export const valuesOf = (form) => Object.fromEntries([...form.elements].filter((each) => each.name).map((each) =>
  [each.name, each.type === "datetime-local" && each.value ? new Date(each.value).toISOString() : each.value]));

/** What a link has chosen, and no field shows. Each can be taken away. */
function chips(filters) {
  const { cause, calls, job } = filters;
  const labels = { cause: cause !== undefined && `cause: ${cause}`, calls: calls && `calls ${calls.split(":")[1]}`, job: job && `job ${job}` };
  return Object.entries(labels).filter(([, label]) => label).map(([name, label]) =>
    h("a.chip", { href: changed({ [name]: null }), title: "Take this filter away" }, label, " ✕"));
}

export function filterForm(filters, ...fields) {
  const onsubmit = (event) => {
    event.preventDefault();
    const next = changed(valuesOf(event.target));
    if (next === location.hash) dispatchEvent(new Event("changed"));
    else location.hash = next;
  };
  return h("section",
    h("form.filters", { onsubmit, novalidate: "", "data-id": "filters" }, fields, h("button", "Search")),
    chips(filters).length > 0 && h("div.buttons", chips(filters)));
}

export function pager(data, first = "Newest", next = "Older") {
  if (data.isSearching) {
    return h("div.row.searching", h("progress", { value: data.searched }), quiet(`searched ${Math.floor(100 * data.searched)}%`));
  }
  const isLater = current().filters.after;
  return [
    data.items.length === 0 && quiet(isLater ? "No more." : "None found."),
    Boolean(isLater || data.next) && h("div.row",
      h("span", isLater && h("a", { href: changed({}) }, first)),
      data.next && h("a", { href: changed({ after: data.next }) }, next)),
  ];
}
