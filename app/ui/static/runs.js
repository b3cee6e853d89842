// The list of runs, one run, and the logs of attempts.
import { button } from "./actions.js";
import { address, link } from "./address.js";
import { STATES, bar, legend, strip } from "./charts.js";
import { count, duration, h, heading, number, quiet, seconds, state, table, time } from "./dom.js";
import { card } from "./failures.js";
import { choiceField, filterForm, pager, textField, timeField } from "./forms.js";

const sum = (rows, name) => rows.reduce((total, row) => total + row[name], 0);
const countsOf = (run) => ({ ...Object.fromEntries(STATES.map((name) => [name, sum(run.steps, name)])), failed: run.failed, skipped: run.skipped });
const failedLink = (run, name, filters) => address("failures", null, { run, state: name === "skipped" && name, ...filters });

/** A run that is done may still have jobs that a subscriber has failed, or that were skipped. */
function runState(run) {
  const mark = (name) => run[name] > 0 && h("a", { href: failedLink(run.id, name) }, state(name, `${number(run[name])} ${name}`));
  const hasEnded = ["done", "published"].includes(run.state);
  return h("span.states", state(hasEnded ? (run.failed ? "failed" : run.skipped ? "skipped" : "done") : run.state, run.state),
    mark("failed"), mark("skipped"));
}

const samples = new Map();

/** Time left goes by the pace of the last minute. There is none while a failed job waits for someone. */
function timing(run, now) {
  if (run.state !== "running" || run.failed > 0 || run.unserved.length > 0) {
    samples.delete(run.id);
    if (run.state === "running" && run.unserved.length > 0) return state("skipped", "no worker");
    return run.ended ? `took ${duration(seconds(run.ended) - seconds(run.started))}` : "";
  }
  const left = sum(run.steps, "waiting") + sum(run.steps, "running"), finished = sum(run.steps, "total") - left;
  const recent = [...(samples.get(run.id) ?? []).filter((each) => now - each.now < 60), { now, finished }];
  samples.set(run.id, recent);
  const pace = (finished - recent[0].finished) / (now - recent[0].now);
  return pace > 0 && left > 0 ? `about ${duration(Math.ceil(left / pace))} left` : "";
}

export const runTable = (found, now) => table(found, [
  ["Run", (run) => link("run", run.id), "name"],
  ["Profile", (run) => run.steps[0]?.name, "name"],
  ["State", runState],
  ["Progress", (run) => bar(countsOf(run)), "progress"],
  ["Done", (run) => `${number(sum(run.steps, "done"))} / ${number(sum(run.steps, "total"))}`, "number"],
  ["Started", (run) => time(run.started)],
  ["Time", (run) => timing(run, now), "number"],
]);

const delayedTable = (found) => table(found, [
  ["Run", (run) => link("run", run.id), "name"],
  ["Topic", (run) => run.topic, "name"],
  ["Key", (run) => h("code", run.key), "text"],
  ["Due", (run) => time(run.due)],
  ["", (run) => h("div.buttons", button("Cancel run", "cancel", { run: run.id }))],
]);

export function runs(data, filters) {
  const isDelayed = filters.state === "delayed";
  return [
    h("h1", isDelayed ? "Delayed events" : "Runs"),
    filterForm(filters,
      choiceField("Profile", "profile", filters, data.profiles),
      choiceField("State", "state", filters, ["running", "held", "failed", "paused", "delayed", "done", "cancelled"]),
      textField("Id contains", "text", filters), timeField("From", "from", filters), timeField("To", "to", filters)),
    h("section",
      data.items.length > 0 && (isDelayed ? delayedTable(data.items) : runTable(data.items, data.now)),
      isDelayed ? pager(data, "Soonest", "Later") : pager(data)),
  ];
}

export function attempt(each, title) {
  const style = { deferred: "waiting", interrupted: "skipped" }[each.outcome] ?? each.outcome;
  return h("div.stack.attempt",
    h("div.row",
      h("h3", title, `${title ? "a" : "A"}ttempt ${number(each.attempt)}`, each.span > 1 && quiet(` · a batch of ${number(each.span)}`)),
      quiet(time(each.started)), each.seconds !== null && quiet(`took ${duration(each.seconds)}`), state(style, each.outcome)),
    each.text && h("pre.log", each.text),
    each.error && (each.traceback?.includes(each.error) ? null : h("pre.cause", each.error)),
    each.traceback && h("pre", each.traceback));
}

function loggedAttempt(each) {
  const which = each.counter ? `, call ${number(each.counter)}` : each.key !== null && [", key ", h("code", each.key)];
  const page = each.offset !== null && address("message", each.topic, { at: `${each.partition}:${each.offset}`, run: each.run });
  return attempt(each, [h(page ? "a" : "span", page ? { href: page } : {}, each.profile, which), ", "]);
}

export const logs = (data, filters) => [
  h("h1", "Logs of ", link("run", data.run)),
  filterForm(filters, choiceField("Profile", "profile", filters, data.profiles)),
  h("section", data.items.map(loggedAttempt), pager(data, "First", "Later")),
];

/** Where a count leads: to those failures, or else to the run's messages. */
const leads = (run, topic, failing, calls) => (name) =>
  (["failed", "skipped"].includes(name) ? failedLink(run, name, { ...failing, calls }) : address("topic", topic, { run, calls }));

function fanout(run, each) {
  const between = (first, last) => leads(run, each.topic, {}, `${each.id}:${first}-${last}`);
  return h("div.stack",
    h("div.row",
      h("h3", each.caller && `${each.caller} → `, each.target, " ", quiet(`· ${each.detail}`)),
      legend(each.counts, between(1, each.cells.at(-1).last))),
    strip(each.cells, between));
}

function steps(run) {
  const counts = (step) => legend(step, leads(run.id, step.topic, { profile: step.kind !== "events" && step.name }));
  return h("section",
    heading("Steps", run.documents > 0 && quiet(`${count(run.documents, "document")} loaded`)),
    table(run.steps, [
      ["Profile or topic", (step) => link("topic", step.topic, step.name, { run: step.kind !== "replay" && run.id }), "name"],
      ["Progress", bar, "progress"],
      ["Jobs", counts],
      ["", (step) => run.replayable.includes(step.name) && step.done > 0 &&
        h("div.buttons", button("Replay", "replay", { topic: step.topic, profile: step.name, run: run.id }))],
    ]));
}

const subscribers = (run) => h("section",
  heading("Subscribers", quiet("what they have left of its events")),
  table(run.subscribers, [
    ["Profile", (each) => each.name, "name"],
    ["Jobs", (each) => legend({ ...each, waiting: each.queued }, (name) => name !== "waiting" && failedLink(run.id, name, { profile: each.name }))],
  ]));

const CHANGES = {
  widened: (each) => `widened to ${each.to}: ${each.found.join(" and ") || "more"} beside ${each.from}`,
  renamed: (each) => `renamed to ${each.column}`,
  set_aside: (each) => `set aside in _extra, as ${each.reason}`,
  moved: () => "moved from _extra to its column",
};

const imported = ({ lines: [result, ...notes], columns }) => h("section",
  heading("Import"), h("p", result), notes.map((note) => h("p.quiet", note)),
  columns.length > 0 && table(columns, [
    ["Table", (each) => each.table, "name"],
    ["Field", (each) => h("code", each.field ?? each.column ?? "more fields"), "text"],
    ["Change", (each) => CHANGES[each.change](each), "text"],
    ["Values", (each) => number(each.count), "number"],
    ["Such as at _id", (each) => h("code", each.example_id), "text"],
  ]));

export function run(data) {
  const isOpen = ["delayed", "running", "paused", "held"].includes(data.state) || data.subscribers.some((each) => each.failed + each.queued > 0);
  return [
    h("div.row",
      h("h1", `Run ${data.id}`),
      runState(data),
      data.started && quiet("started ", time(data.started)),
      data.state === "delayed" && quiet("due ", time(data.due)),
      quiet(timing(data, data.now)),
      h("div.buttons",
        data.failed > 1 && button("Retry all", "retry", { run: data.id }),
        isOpen && data.state !== "cancelled" && button("Cancel run", "cancel", { run: data.id }))),
    data.warnings.length > 0 && h("section.alarm", heading("Warnings"), data.warnings.map((text) => h("p", text))),
    data.paused.map((profile) => h("section", h("div.row", h("p", `It waits for ${profile}, which is paused.`), button("Resume", "resume", { profile })))),
    data.state === "running" && data.unserved.length > 0 &&
      h("section", h("p", `No worker serves ${data.unserved.join(", ")}. Start one with `, h("code", "tokenbus work"), ".")),
    data.steps.length > 0 && steps(data),
    data.subscribers.length > 0 && subscribers(data),
    data.strips.length > 0 && h("section",
      heading("Fan-outs", data.fanouts > data.strips.length && quiet(`${data.strips.length} of ${number(data.fanouts)}, unfinished first`)),
      data.strips.map((each) => fanout(data.id, each))),
    data.failures.length > 0 && h("section.alarm",
      heading("Failed jobs", data.failed > 1 && link("failures", null, `all ${number(data.failed)}`, { run: data.id })),
      data.failures.map(card)),
    data.summaries.map(imported),
    data.logs.items.length > 0 && h("section",
      heading("Logs", data.logs.next && link("logs", data.id, "all logs")),
      data.logs.items.map(loggedAttempt)),
  ];
}
