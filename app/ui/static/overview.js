// The first page: what has failed, the recent runs, and each profile with its routes.
import { button } from "./actions.js";
import { link } from "./address.js";
import { throughput } from "./charts.js";
import { count, duration, h, heading, listed, number, quiet, seconds, state, table, time } from "./dom.js";
import { card, causes, retrying } from "./failures.js";
import { graph } from "./graph.js";
import { runTable } from "./runs.js";

const CAUSES = 5;

function failed(found) {
  const isFew = !found.next;
  return found.jobs > 0 && h("section.alarm",
    heading("Failed jobs", !isFew && link("failures", null, `all ${number(found.jobs)} with ${count(found.all_causes, "cause")}${retrying(found)}`)),
    isFew ? found.items.map(card) : causes(found.causes.slice(0, CAUSES)));
}

function notes(group, now) {
  const { schedule } = group;
  return [
    !group.in_project && quiet("not in the project file"),
    group.paused && state("skipped", "paused"),
    group.replaying && quiet("newer work waits for ", link("run", group.replaying, "a replay")),
    schedule && quiet(`${schedule.rule}: next tick `, time(schedule.next_tick)),
    schedule?.is_blocked && link("run", schedule.last_run, state("failed", "its last run blocks it")),
    group.seconds_behind !== null && quiet(`follows, at most ${duration(group.seconds_behind)} behind`),
    group.follow_error && h("span.cause", `cannot follow: ${group.follow_error}`),
    group.is_sync && quiet(group.synced ? `syncs, at most ${duration(now - seconds(group.synced))} behind` : "has no finished sync"),
  ].filter(Boolean).map((note) => h("div", note));
}

const profiles = (groups, now) => table(groups, [
  ["Profile", (group) => [link("runs", null, group.name, { profile: group.name }), notes(group, now)], "name"],
  ["Topics", (group) => listed(group.topics.map((name) => link("topic", name))), "name"],
  ["Workers", (group) => (group.waiting && !group.workers ? state("skipped", "none") : group.workers), "number"],
  ["Running", (group) => number(group.running), "number"],
  ["Waiting", (group) => number(group.waiting), "number"],
  ["Failed", (group) => (group.failed ? link("failures", null, number(group.failed), { profile: group.name }) : 0), "number"],
  ["", (group) => group.in_project &&
    h("div.buttons", button(group.paused ? "Resume" : "Pause", group.paused ? "resume" : "pause", { profile: group.name }))],
]);

export function overview(data) {
  const [chart, peak] = throughput(data.throughput), recent = [...data.runs, ...data.older_runs];
  return [
    failed(data.failures),
    h("section",
      heading("Runs", data.delayed > 0 && link("runs", null, count(data.delayed, "delayed event"), { state: "delayed" }), link("runs", null, "all runs")),
      recent.length === 0 ? quiet("None yet. Start one with ", h("code", "tokenbus run PROFILE"), ".") : runTable(recent, data.now)),
    h("section", heading("Routes", quiet("done counts the last 24 hours")), graph(data.graph, data.groups)),
    h("section", heading("Profiles"), profiles(data.groups, data.now)),
    h("section.filled",
      heading("Throughput", quiet(`peak ${count(peak, "job")} a minute`)),
      chart,
      h("div.row", quiet(`${data.throughput.length} minutes ago`), quiet("now"))),
  ];
}
