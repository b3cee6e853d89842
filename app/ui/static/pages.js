// The three pages. Each is a function from the server's answer to elements.
import { button } from "./api.js";
import { bar, legend, strip, throughput, total } from "./charts.js";
import { count, duration, facts, h, link, number, state, table, time } from "./dom.js";
import { graph } from "./graph.js";

const quiet = (...text) => h("span.quiet", text);
const heading = (title, ...beside) => h("div.row", h("h2", title), beside);
const listed = (items) => items.flatMap((item, index) => (index ? [", ", item] : [item]));
const warnings = (texts) => texts.length > 0 && h("section.alarm", heading("Warnings"), texts.map((text) => h("p", text)));
const runState = (run) => state(run.state === "published" ? "done" : run.state, run.state);
const cancel = (run) =>
  button("Cancel run", { verb: "cancel", run }, `The jobs of run ${run} that have not run are dropped, and its on_complete does not fire.`);

const groupNote = (group) => (group.replaying
  ? quiet(" (newer work waits for ", link("run", group.replaying, "a replay"), ")")
  : !group.in_project && quiet(" (not in the project file)"));

const samples = new Map();

/** Time left goes by the pace of the last minute if it has one, since a run may have stood held for hours. */
function timing(run, now) {
  if (run.state !== "running") {
    samples.delete(run.id);
    return run.ended ? `took ${duration(run.ended - run.started)}` : "";
  }
  if (run.unserved.length > 0) return state("skipped", "no worker");
  const left = run.counts.waiting + run.counts.running, finished = total(run.counts) - left;
  const recent = [...(samples.get(run.id) ?? []).filter((each) => now - each.now < 60), { now, finished }];
  samples.set(run.id, recent);
  const pace = (finished - recent[0].finished) / (now - recent[0].now) || finished / (now - run.started);
  return pace > 0 && left > 0 ? `about ${duration(Math.ceil(left / pace))} left` : "";
}

function failure(job, open) {
  const outlook = {
    held: job.behind ? `holds ${count(job.behind, "job")}` : "held",
    dead: "dead letter",
    retrying: "will retry",
  }[job.state];
  const attempts = job.attempts.map((each) => h("div", quiet(`${each.attempt} · `, time(each.happened), " "), each.error));
  return h("div.stack", { "data-id": job.id },
    h("div.row",
      h("h3", job.profile, job.total > 1 && `, call ${number(job.counter)} of ${number(job.total)}`, " ", quiet(`· ${outlook} · `, link("run", job.run))),
      h("div.buttons",
        button("Retry", { verb: "retry", job: job.id }),
        button("Skip", { verb: "skip", job: job.id }, "This job is passed over for good, and the jobs behind it go on."),
        cancel(job.run),
        job.replays && button("Replay", { verb: "replay", topic: job.topic, profile: job.profile, run: job.run }))),
    h("code.cause", job.error),
    h("details", open ? { open: "" } : {},
      h("summary", "Token, variables, attempts and traceback"),
      h("div.stack",
        facts([
          ["Token", job.token && h("code", job.token)],
          ["Key", job.key && h("code", job.key)],
          ["Message", [link("topic", job.topic), ` ${job.partition}:${job.offset}`]],
          ...job.variables.map(([name, value]) => [h("code", name), h("code", value)]),
          ["Attempts", attempts],
        ]),
        job.traceback && h("pre", job.traceback))));
}

const failures = (jobs, open, all = jobs.length) => jobs.length > 0 &&
  h("section.alarm",
    heading("Failed jobs", all > jobs.length && quiet(`the oldest ${jobs.length} of ${number(all)}`)),
    jobs.slice(0, 3).map((job, index) => failure(job, open && index === 0)),
    jobs.length > 3 && h("details",
      h("summary", `${jobs.length - 3} more`),
      h("div.stack.more", jobs.slice(3).map((job) => failure(job, false)))));

export function overview(data) {
  const [chart, peak] = throughput(data.throughput);
  return [
    warnings(data.warnings),
    failures(data.failures, false, data.failed),
    h("section", heading("Profiles", quiet("done counts the last 24 hours")), graph(data.nodes, data.edges)),
    h("section", heading("Runs"), data.runs.length === 0
      ? quiet("None yet. Start one with ", h("code", "tokenbus run PROFILE"), ".")
      : table(data.runs, [
        ["Run", (run) => link("run", run.id), "name"],
        ["Profile", (run) => run.steps[0]?.name, "minor"],
        ["State", runState],
        ["Progress", (run) => bar(run.counts), "wide"],
        ["Jobs", (run) => `${number(run.counts.done + run.counts.skipped)} / ${number(total(run.counts))}`, "number.minor"],
        ["Started", (run) => run.started && time(run.started), "minor"],
        ["Time", (run) => timing(run, data.now), "number.minor"],
      ])),
    h("div.pair",
      h("section", heading("Groups"), table(data.groups, [
        ["Profile", (group) => [group.profile, groupNote(group)], "name"],
        ["Topics", (group) => listed(group.topics.map((name) => link("topic", name))), "name"],
        ["Workers", (group) => (group.lag && !group.workers ? state("skipped", "none") : group.workers), "number"],
        ["Lag", (group) => number(group.lag), "number"],
      ])),
      h("section.filled",
        heading("Throughput", quiet(`peak ${count(peak, "job")} a minute`)),
        chart,
        h("div.row", quiet(`${data.throughput.length} minutes ago`), quiet("now")))),
  ];
}

const fanout = (each) => h("div.stack",
  h("div.row", h("h3", each.caller && `${each.caller} → `, each.target, " ", quiet(`· ${each.detail}`)), legend(each.counts)),
  strip(each.cells));

export function run(data) {
  const open = ["delayed", "running", "paused", "held"].includes(data.state);
  return [
    h("div.row",
      h("h1", `Run ${data.id}`),
      runState(data),
      data.started && quiet("started ", time(data.started)),
      quiet(timing(data, data.now)),
      h("div.buttons", data.counts.failed > 1 && button("Retry all", { verb: "retry", run: data.id }), open && cancel(data.id))),
    warnings(data.warnings),
    data.state === "running" && data.unserved.length > 0 &&
      h("section", h("p", `No worker serves ${data.unserved.join(", ")}. Start one with `, h("code", "tokenbus work"), ".")),
    data.steps.length > 0 && h("section",
      heading("Steps", data.documents > 0 && quiet(`${count(data.documents, "document")} loaded`)),
      table(data.steps, [
        ["Profile or topic", (step) => link("topic", step.topic, step.name), "name"],
        ["Progress", (step) => bar(step.counts), "wide.minor"],
        ["Jobs", (step) => legend(step.counts)],
        ["", (step) => step.replays && step.counts.done > 0 &&
          button("Replay", { verb: "replay", topic: step.topic, profile: step.name, run: data.id }), "number"],
      ])),
    data.strips.length > 0 && h("section",
      heading("Fan-outs", data.fanouts > data.strips.length && quiet(`${data.strips.length} of ${number(data.fanouts)}, unfinished first`)),
      data.strips.map(fanout)),
    failures(data.failures, true),
    data.summaries.map(([result, ...notes]) => h("section", heading("Import"), h("p", result), notes.map((note) => h("p.quiet", note)))),
  ];
}

export function topic(data) {
  const replay = (message) => data.profiles.map((profile) => button(
    data.profiles.length > 1 ? `Replay to ${profile}` : "Replay from here",
    { verb: "replay", topic: data.name, profile, start: `${message.partition}:${message.offset}` }));
  return [
    h("h1", `Topic ${data.name}`),
    h("section", heading("Newest messages"), data.messages.length === 0 ? quiet("None.") : table(data.messages, [
      ["Offset", (message) => `${message.partition}:${message.offset}`],
      ["Time", (message) => time(message.time), "minor"],
      ["Key", (message) => h("code", message.key), "minor"],
      ["Value", (message) => h("code", { title: message.headers }, message.value), "wide"],
      ["Run", (message) => message.run && link("run", message.run), "minor"],
      ["", (message) => h("div.buttons", replay(message))],
    ])),
  ];
}
