// Topics, a topic's messages, one message with its jobs, and the form that replays them.
import { button, perform } from "./actions.js";
import { address, changed, given, link } from "./address.js";
import { count, facts, h, heading, listed, quiet, state, table, time, verbatim } from "./dom.js";
import { failureButtons } from "./failures.js";
import { choiceField, filterForm, pager, textField, timeField, valuesOf } from "./forms.js";
import { attempt } from "./runs.js";

/** Bytes as they were sent: text with its spaces and line breaks, anything else in hex. */
function bytes(value, tag = "code", none = "none") {
  if (!value) return quiet(none);
  if (value.size === 0) return quiet("empty");
  const note = [value.hex !== undefined && "binary", value.is_cut && "the start", count(value.size, "byte")].filter(Boolean);
  return [h(`${tag}.value`, value.hex ?? verbatim(value.text), value.is_cut && "…"), note.length > 1 && h("span.tag", note.join(", "))];
}

export const topics = (data) => [
  h("h1", "Topics"),
  h("section", table(data.topics, [
    ["Topic", (each) => link("topic", each.name), "name"],
    ["Read by", (each) => listed(each.readers.map((reader) => reader.name)), "name"],
  ])),
];

export function topic(data, filters) {
  const profile = data.readers.find((reader) => reader.can_replay)?.name;
  const form = (chosen) => address("replay", null, { topic: data.name, profile, key: filters.key, run: filters.run, to: filters.to, ...chosen });
  const place = (each) => `${each.partition}:${each.offset}`;
  return [
    h("div.row", h("h1", `Topic ${data.name}`), h("a", { href: form({ from: filters.from }) }, "Replay…")),
    filterForm(filters,
      textField("Key", "key", filters), textField("Run", "run", filters), textField("Value or key contains", "text", filters),
      timeField("From", "from", filters), timeField("To", "to", filters)),
    h("section", data.items.length > 0 && table(data.items, [
      ["Message", (each) => link("message", data.name, place(each), { at: place(each) })],
      ["Time", (each) => time(each.time)],
      ["Key", (each) => bytes(each.key), "text"],
      ["Value", (each) => bytes(each.value, "code", "tombstone"), "text.wide"],
      ["Run", (each) => link("run", each.run), "name"],
      ["", (each) => h("a", { href: form({ from: each.time }) }, "Replay from here")],
    ]), pager(data)),
  ];
}

const STYLES = { held: "failed", dead: "failed", retrying: "failed", done: "done", running: "running", skipped: "skipped", cancelled: "cancelled" };

function job(data, each) {
  const hasRun = !each.is_replay && /^(done|skipped|cancelled)/.test(each.state);
  const one = { topic: data.topic, profile: each.profile, at: `${data.partition}:${data.offset}` };
  return h(`section.job.${each.failure ? "alarm" : ""}`,
    h("div.row",
      h("h2", each.profile, each.is_replay && quiet(" · in the replay ", link("run", each.run))),
      state(STYLES[each.state] ?? "waiting", each.state === "dead" ? "dead letter" : each.state),
      each.failure ? failureButtons(each.failure) : hasRun && each.can_replay && button("Run again", "replay", one)),
    each.failure?.span > 1 && h("p", `It has failed in a batch of ${count(each.failure.span, "job")}.`),
    each.attempts.map((made) => attempt(made)),
    quiet("Job ", h("code", each.job), each.attempts.length === 0 && each.state === "done" && ". It has no log: a quick, silent job leaves none."));
}

export const message = (data) => [
  h("h1", `Message ${data.partition}:${data.offset} of `, link("topic", data.topic)),
  h("section", facts([
    ["Time", time(data.time)],
    ["Run", link("run", data.run)],
    ["Key", bytes(data.key)],
    ["Call", data.counter],
    ["Token", data.token && h("code.value", verbatim(data.token))],
    ...data.variables.map(([name, value]) => [h("code", name), h("code.value", verbatim(value))]),
  ])),
  h("section.sent", heading("Value"), bytes(data.value, "pre", "None: it is a tombstone."),
    data.headers.length > 0 && h("details",
      h("summary", count(data.headers.length, "header")),
      facts(data.headers.map(([name, value]) => [h("code", name), bytes(value)])))),
  data.has_payload && h("section", heading("Payload"), bytes(data.payload, "pre", "It is no longer kept.")),
  data.jobs.map((each) => job(data, each)),
  data.jobs.length === 0 && h("section", quiet("No profile reads this topic.")),
];

export function replay(data, filters) {
  const onsubmit = (event) => {
    event.preventDefault();
    const { routes, ...chosen } = valuesOf(event.target);
    history.replaceState(null, "", changed({ ...chosen, routes }));
    perform("Replay", { verb: "replay", filters: given(chosen), routes: routes !== "leave out" });
  };
  return [
    h("h1", "Replay"),
    h("section",
      h("p.quiet", "Runs stored messages again, from all partitions, as a new run of one profile. You see their number first."),
      h("form.filters", { onsubmit, novalidate: "", "data-id": "replay" },
        choiceField("Topic", "topic", filters, data.topics.map((each) => each.name), "choose"),
        choiceField("Profile", "profile", filters, data.replayable, "choose"),
        timeField("From", "from", filters), timeField("To", "to", filters),
        textField("Key", "key", filters), textField("Run", "run", filters),
        choiceField("Routes", "routes", filters, ["follow", "leave out"], null),
        h("button.primary", "Replay"))),
  ];
}
