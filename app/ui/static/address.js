// The address: "#/PAGE/NAME?FILTERS". It holds all that decides what is shown, so it can be passed on.
import { h } from "./dom.js";

/** Leaves out the filters that are not given. An empty cause is one: that of a failure without an error. */
export const given = (filters) =>
  Object.fromEntries(Object.entries(filters).filter(([name, value]) => value || (name === "cause" && value === "")));

export function address(page, name, filters = {}) {
  const query = new URLSearchParams(given(filters)).toString();
  return `#/${page}${name ? `/${encodeURIComponent(name)}` : ""}${query && `?${query}`}`;
}

export function current() {
  const [, page, name, query] = location.hash.match(/^#\/([a-z]+)(?:\/([^?]+))?(?:\?(.*))?$/) ?? [, "overview"];
  // As a query's value, a stray "%" stays what it is.
  const decoded = name && new URLSearchParams(`name=${name.replace(/[+&]/g, encodeURIComponent)}`).get("name");
  return { page, name: decoded, filters: Object.fromEntries(new URLSearchParams(query)) };
}

/** The address of this page with other filters. It begins at the newest again, unless `after` is among them. */
export function changed(filters) {
  const now = current();
  return address(now.page, now.name, { ...now.filters, after: null, ...filters });
}

export const link = (page, name, text = name, filters = {}) => h("a", { href: address(page, name, filters) }, text);
