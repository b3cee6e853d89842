// Shows the page that the address names, and keeps it up to date.
import { withoutMisclicks } from "./actions.js";
import { current, given } from "./address.js";
import { acceptToken, call } from "./api.js";
import { h, patch, sentence, state } from "./dom.js";
import { failures } from "./failures.js";
import { message, replay, topic, topics } from "./messages.js";
import { overview } from "./overview.js";
import { logs, run, runs } from "./runs.js";

const PAGES = { overview, runs, run, logs, failures, topics, topic, message, replay };
const SECTIONS = { overview: "", run: "runs", logs: "runs", topic: "topics", message: "topics" };
const PAGE_ITEMS = 50, SILENCE_MS = 3000, PATIENCE_MS = 60_000, LONG_SEARCH_MS = 3000;
const [main, trouble, notices, live, project] =
  ["main", "#trouble", "#notices", "#live", "#project"].map((each) => document.querySelector(each));
let timer, loading;

/** Say how current the page is. With a problem, what it still shows is dimmed. */
function report(style, word, problem) {
  patch(live, h("span", state(style, word)));
  trouble.hidden = !problem;
  trouble.textContent = problem ? sentence(problem) : "";
  main.classList.toggle("stale", Boolean(problem) && style === "failed");
}

function show(page, data, filters) {
  project.textContent = data.project;
  document.title = `${data.project} · Tokenbus`;
  withoutMisclicks(() => {
    patch(notices, h("div", data.notices.map((text) => h("p", sentence(text)))));
    patch(main, h("main", PAGES[page](data, filters)));
  });
}

async function ask(page, filters, signal) {
  const silence = setTimeout(() => signal.aborted ||
    report("failed", "not updating", "no answer yet: the page's server, the ledger or the bus is slow or frozen"), SILENCE_MS);
  try {
    const query = new URLSearchParams(given(filters));
    return await call(`${page}?${query}`, { signal: AbortSignal.any([signal, AbortSignal.timeout(PATIENCE_MS)]) });
  } finally {
    clearTimeout(silence);
  }
}

/** Load the page. A search comes in steps, which are shown unless it only updates. Gives whether it took several. */
async function load({ page, name, filters }, signal, isUpdate) {
  const asked = page === "replay" ? {} : { ...filters, name };
  let data = await ask(page, asked, signal), isSearch = false;
  while ("searched" in data && data.next && data.items.length < PAGE_ITEMS) {
    isSearch = true;
    if (!isUpdate) {
      report("running", "searching");
      show(page, { ...data, isSearching: true }, filters);
    }
    const more = await ask(page, { ...asked, after: data.next, limit: PAGE_ITEMS - data.items.length }, signal);
    data = { ...more, items: [...data.items, ...more.items] };
  }
  show(page, data, filters);
  return isSearch;
}

function askForToken() {
  localStorage.setItem("wanted", location.hash);
  const onsubmit = (event) => {
    event.preventDefault();
    if (acceptToken(event.target.elements.token.value)) refresh();
  };
  patch(main, h("main", h("section", h("form.filters", { onsubmit, "data-id": "token" },
    h("label.grow", "Or paste that link here", h("input", { name: "token", type: "password", autocomplete: "off" })),
    h("button.primary", "Open")))));
}

async function refresh({ isUpdate } = {}) {
  clearTimeout(timer);
  loading?.abort();
  const { signal } = (loading = new AbortController()), began = performance.now(), wanted = current();
  let pause = 1000;
  try {
    if (!Object.hasOwn(PAGES, wanted.page)) throw new Error("there is no such page");
    const isSearch = await load(wanted, signal, isUpdate);
    localStorage.removeItem("wanted");
    // A long search is not repeated, and a slow ledger is asked less often, so that watching never slows the work.
    const took = performance.now() - began;
    if (isSearch && took > LONG_SEARCH_MS) return report("waiting", `as of ${new Date().toLocaleTimeString("sv-SE")}`);
    report("done", "live");
    pause = Math.min(4000, Math.max(pause, 3 * took));
  } catch (error) {
    if (signal.aborted) return;
    report(error.status === 401 ? "waiting" : "failed", "not updating", error.message);
    main.querySelector(".loading")?.remove();
    if (error.status === 401) askForToken();
  }
  timer = setTimeout(() => document.hidden || refresh({ isUpdate: true }), pause);
}

function navigate() {
  if (location.hash.startsWith("#token=") && acceptToken(location.hash)) {
    history.replaceState(null, "", localStorage.getItem("wanted") || "#/");
  }
  const { page } = current();
  for (const each of document.querySelectorAll("nav a")) {
    each.classList.toggle("current", each.hash === `#/${SECTIONS[page] ?? page}`);
  }
  main.replaceChildren(h("progress.loading", { "aria-label": "Loading" }));
  scrollTo(0, 0);
  refresh();
}

addEventListener("hashchange", navigate);
addEventListener("changed", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
navigate();
