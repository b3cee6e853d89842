// Shows the page that the address names, and keeps it up to date.
import { call, sentence } from "./api.js";
import { h, patch, state } from "./dom.js";
import * as pages from "./pages.js";

const [main, trouble, live, project] = ["main", "#trouble", "#live", "#project"].map((each) => document.querySelector(each));
let timer, latest = 0;

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest, began = performance.now();
  const [, kind = "overview", name = ""] = location.hash.match(/^#\/(run|topic)\/(.+)/) ?? [];
  const data = await call(`${kind}?name=${name}`).catch((error) => ({ error: error.message }));
  if (turn !== latest) return;
  // A slow ledger is asked less often, so that watching never slows the work.
  timer = setTimeout(() => document.hidden || refresh(), Math.max(1000, 5 * (performance.now() - began)));
  trouble.hidden = !data.error;
  patch(live, h("span", data.error ? state("failed", "not updating") : state("done", "live")));
  if (data.error) {
    trouble.textContent = sentence(data.error);
  } else {
    project.textContent = data.project;
    document.title = `${data.project} · Tokenbus`;
    patch(main, h("main", pages[kind](data)));
  }
}

function navigate() {
  const [, token] = location.hash.match(/^#token=([\w-]+)$/) ?? [];
  if (token) {
    localStorage.setItem("token", token);
    history.replaceState(null, "", "#/");
  }
  main.replaceChildren();
  refresh();
}

addEventListener("hashchange", navigate);
addEventListener("changed", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
navigate();
