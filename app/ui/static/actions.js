// The buttons that change something. The server words each question, and then does just what that has named.
import { call } from "./api.js";
import { h, sentence, visible } from "./dom.js";

const dialog = document.querySelector("dialog"), notice = document.querySelector("#notice");
const [title, text, progress, back, confirm] = ["h2", "p", "progress", "button", ".primary"].map((each) => dialog.querySelector(each));
const SETTLE_MS = 800, QUIET_MS = 300;
let hiding, pointer, running = null;

function tell(message) {
  notice.textContent = sentence(message);
  notice.hidden = false;
  clearTimeout(hiding);
  hiding = setTimeout(() => (notice.hidden = true), 10_000);
}

/** Show a question, or with none a sign of work. */
function show(label, question, waiting) {
  title.textContent = visible(question ? `${label}?` : label);
  text.textContent = visible(question ?? waiting);
  confirm.textContent = visible(label);
  [progress.hidden, confirm.hidden] = [Boolean(question), !question];
  if (!dialog.open) dialog.showModal();
}

/** Send a request, and show that it is under way if it takes a moment. */
async function request(body, label, waiting) {
  const timer = setTimeout(() => running?.wanted && show(label, null, waiting), dialog.open ? 0 : QUIET_MS);
  return call("action", { body }).finally(() => clearTimeout(timer));
}

/** Do an action, after its question if it has one. Closing the dialog or leaving the page drops the question. */
export async function perform(label, action) {
  if (running?.wanted) return;
  const own = (running = { wanted: true });
  const isWanted = () => running === own && own.wanted;
  back.textContent = "Go back";
  try {
    let answer = await request(action, label, "Counting what this would change…");
    if (answer.question) {
      if (!isWanted()) return;
      show(label, answer.question);
      if (!(await new Promise((resolve) => (own.answer = resolve)))) return;
      back.textContent = "Close";
      show(label, null, "Working on it. It goes on if you close this.");
      answer = await call("action", { body: { verb: "confirm", ticket: answer.ticket } });
    }
    tell(answer.message);
  } catch (error) {
    tell(error.message);
  } finally {
    if (running === own) dismiss();
    dispatchEvent(new Event("changed"));
  }
}

function dismiss() {
  if (running) running.wanted = false;
  running?.answer?.(false);
  dialog.close();
}

dialog.querySelector("form").onsubmit = (event) => event.preventDefault();
// The second click of a double click may land on a dialog that the first has opened.
confirm.onclick = (event) => event.detail > 1 || running.answer?.(true);
back.onclick = (event) => event.detail > 1 || dismiss();
dialog.oncancel = dismiss;
addEventListener("hashchange", dismiss);

for (const type of ["pointermove", "pointerdown"]) addEventListener(type, (event) => (pointer = [event.clientX, event.clientY]));

/** Make a change to the page. A button that this moves under the pointer takes no click for a moment. */
export function withoutMisclicks(change) {
  const under = () => pointer && document.elementFromPoint(...pointer)?.closest("main button");
  const before = under();
  change();
  const after = under();
  if (after && after !== before) after.settles = performance.now() + SETTLE_MS;
}

export function button(label, verb, filters, style = verb === "retry" ? "primary" : "") {
  const onclick = (event) => {
    const isMisclick = event.detail > 1 || (event.detail && performance.now() < event.currentTarget.settles);
    if (!isMisclick) perform(label, { verb, filters });
  };
  const { to, ...identity } = filters; // a job that has failed once more keeps its button
  return h(`button.${style}`, { onclick, "data-id": JSON.stringify([verb, identity]) }, label);
}
