// Talking to the server, and the buttons that change something.
import { h, visible } from "./dom.js";

export async function call(path, body) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  const request = body ? { method: "POST", body: JSON.stringify(body) } : { signal: AbortSignal.timeout(30_000) };
  const response = await fetch(`api/${path}`, { headers, ...request }).catch(() => {
    throw new Error("the page's server does not answer; is tokenbus ui still running?");
  });
  const content = await response.json().catch(() => ({ error: `the page's server answered ${response.status}` }));
  if (!response.ok) throw new Error(content.error);
  return content;
}

export const sentence = (text) => visible(text[0].toUpperCase() + text.slice(1));

let hiding;
function tell(text) {
  const notice = document.querySelector("#notice");
  notice.textContent = sentence(text);
  notice.hidden = false;
  clearTimeout(hiding);
  hiding = setTimeout(() => (notice.hidden = true), 8000);
}

function confirmed(label, question) {
  const dialog = document.querySelector("dialog");
  dialog.querySelector("h2").textContent = visible(`${label}?`);
  dialog.querySelector("p").textContent = visible(question);
  dialog.querySelector(".primary").textContent = visible(label);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

/** An action that cannot be undone has a question. That of a replay comes from its dry run. */
export function button(label, action, question) {
  const onclick = async () => {
    try {
      const asked = action.verb === "replay" ? (await call("action", { ...action, dry_run: true })).message : question;
      if (asked && !(await confirmed(label, asked))) return;
      tell((await call("action", action)).message);
      dispatchEvent(new Event("changed"));
    } catch (error) {
      tell(error.message);
    }
  };
  return h(`button.${action.verb === "retry" ? "primary" : ""}`, { onclick, "data-id": JSON.stringify(action) }, label);
}
