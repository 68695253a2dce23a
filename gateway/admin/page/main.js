// Fetches /stats every second, and fills each card from it.

import * as changing from "./changing.js";
import { toggle, update } from "./dom.js";
import { clock, delay, period } from "./format.js";
import * as jobs from "./jobs.js";
import * as saving from "./saving.js";
import * as waiting from "./waiting.js";
import * as working from "./working.js";

const POLL_MS = 1000, TIMEOUT_MS = 4000;
// By its element's id, a function from the figures and a view to its content. No content hides it.
const CARDS = { ...working.cards, ...waiting.cards, ...jobs.cards, ...saving.cards, ...changing.cards };
// A URL with a password in it, which the page's own may have, cannot be fetched.
const STATS_URL = Object.assign(new URL("stats", location.href), { username: "", password: "" });

const byId = (id) => document.getElementById(id);
let latest = null, fetchedAtMs = 0, pointer = null;

function showCards(ids = Object.keys(CARDS)) {
  if (!latest) return;
  // Measured before anything changes, so that the page is laid out once.
  const widths = ids.map((id) => byId(id).querySelector("svg")?.clientWidth);
  ids.forEach((id, at) => {
    const view = { width: widths[at] || 400, pointer: pointer?.id === id ? pointer.x : null, atMs: fetchedAtMs };
    const content = CARDS[id](latest, view);
    byId(id).hidden = !content;
    update(byId(id), content);
  });
}

function showState(tone, words, trouble = "") {
  byId("state").className = `pill ${tone}`;
  update(byId("state"), words);
  document.title = `${words} · batchgate`;
  document.body.classList.toggle("stale", Boolean(trouble));
  byId("trouble").hidden = !trouble;
  update(byId("trouble"), trouble);
}

function show(stats) {
  const isFirst = !latest;
  [latest, fetchedAtMs] = [stats, Date.now()];
  document.querySelector("main").hidden = false;
  showState(...working.VERDICTS[stats.health.state]);
  const lag = delay(stats.recent.loop_lag_p99_ms);
  update(byId("about"), `This replica · ${stats.version} · up ${period(stats.uptime_s)} · loop lag p99 ${lag}`);
  showCards();
  // Only now do the charts have a width.
  if (isFirst) showCards();
}

function showTrouble(status) {
  const age = latest ? ` The figures below are from ${clock(fetchedAtMs)}.` : "";
  if (status === 401) showState("bad", "Signed out", `The admin token was refused. Reload the page to give it again.${age}`);
  else showState("bad", "Unreachable", `The gateway is unreachable.${age} Trying again every second.`);
}

async function fetchStats() {
  try {
    const reply = await fetch(STATS_URL, { signal: AbortSignal.timeout(TIMEOUT_MS) });
    return reply.ok ? { stats: await reply.json() } : { status: reply.status };
  } catch {
    return {};
  }
}

async function poll() {
  if (document.hidden && latest) return setTimeout(poll, POLL_MS);
  const { stats, status } = await fetchStats();
  // After a 401, each further try would make the browser ask for the token again.
  if (status !== 401) setTimeout(poll, POLL_MS);
  return stats ? show(stats) : showTrouble(status);
}

for (const card of document.querySelectorAll(".chart")) {
  const point = (event) => {
    const svg = event.type !== "pointerleave" && event.target.closest("svg");
    pointer = svg ? { id: card.id, x: event.clientX - svg.getBoundingClientRect().left } : null;
    showCards([card.id]);
  };
  for (const type of ["pointerdown", "pointermove", "pointerleave"]) card.addEventListener(type, point);
}
addEventListener("click", ({ target }) => {
  if (!target.dataset?.list) return;
  toggle(target.dataset.list);
  showCards();
});
addEventListener("resize", () => showCards());
poll();
