// Is it working?

import { timeChart } from "./charts.js";
import { advice, fold, h, heading, item, name, note } from "./dom.js";
import { ago, amount, counted, period, sum } from "./format.js";

export const VERDICTS = {
  working: ["good", "Working"],
  waiting: ["quiet", "Waiting for replies"],
  idle: ["quiet", "Idle"],
  degraded: ["warn", "Needs attention"],
  failing: ["bad", "Failing"],
};
// The worst come first.
const ENDPOINT_STATES = {
  failing: ["bad", "Failing"],
  silent: ["warn", "Not answering"],
  degraded: ["warn", "Some calls fail"],
  working: ["good", "Answering"],
  unused: ["quiet", "Not called yet"],
};
const STATUS_PAINTS = { 401: "purple", 429: "yellow", 499: "grey", 502: "red", 503: "orange", 504: "pink" };
const MAX_ENDPOINTS = 5, MAX_STATUSES = 5;

function health({ health: { state, problems }, recent, tenants }) {
  const [tone, verdict] = VERDICTS[state], failed = sum(recent.failures.map((each) => each.requests));
  const waiting = sum(tenants.flatMap((each) => Object.values(each.queued)));
  const summary = [
    recent.requests
      ? `In the last minute: ${counted(recent.requests, "request")}, of which ${failed ? amount(failed) : "none"} failed.`
      : "No request has ended in the last minute.",
    waiting > 0 && ` Queued now: ${amount(waiting)}.`,
  ];
  return [
    h("div", "head", h("span", `verdict dot ${tone}`, verdict), h("span", "quiet", summary)),
    problems.map(({ level, what, advice: text, since_s: sinceS }, at) => item(
      what.replace(/[\d,]+ /g, ""),
      h("b", VERDICTS[level]?.[0] ?? "", what),
      sinceS != null && (level === "note" ? ago(sinceS) : `for ${period(sinceS)}`),
      problems.findIndex((each) => each.advice === text) === at && advice(text))),
  ];
}

function welcome({ used, jobs, listen, tls, health: { state } }) {
  if (used || jobs?.batches.length || state === "failing" || state === "degraded") return null;
  const base = `http${tls ? "s" : ""}://${listen.replace(/^(0\.0\.0\.0|\[::\])/, location.hostname)}/v1`;
  return [
    heading("No model has answered yet"),
    h("p", "", "Point your client's base URL at ", h("code", { id: "base" }, base), " and send several requests at once:"),
    h("pre", { id: "example" }, `seq 50 | xargs -P 50 -I N curl -s -o /dev/null ${base}/embeddings \\
  -H "Authorization: Bearer $API_KEY" -H "Content-Type: application/json" \\
  -d '{"model": "text-embedding-3-small", "input": "hello N"}'`),
    note("Use a model and a key that your upstream knows. The page fills in as they are answered."),
  ];
}

function queueOf({ queue, replicas, dropped }) {
  if (queue === "local") return "queue in this process";
  if (queue === "alone") return h("span", "warn", "Redis is away");
  return `Redis queue shared by ${counted(replicas, "replica")}${dropped ? `, ${amount(dropped)} entries dropped` : ""}`;
}

function endpoint(each) {
  const [tone, state] = ENDPOINT_STATES[each.state], error = each.last_error;
  const facts = [
    `${amount(each.in_flight)}${each.max_in_flight ? ` of ${amount(each.max_in_flight)}` : ""} in flight`,
    each.last_call_s > 10 && `last called ${ago(each.last_call_s)}`,
    each.ejected_s > 0 && `ejected for ${period(each.ejected_s)} more`,
    each.paused_s > 0 && `paused for ${period(each.paused_s)} more`,
    !error && "no errors",
  ];
  return h("div", { class: "detail endpoint", "data-key": each.name },
    h("div", "head", name(each.name), h("span", "end",
      h("span", `dot ${tone}`, state), each.since_s != null && h("span", "soft", ` for ${period(each.since_s)}`))),
    note(facts.filter(Boolean).join(" · ")),
    error && note("Last error: ", h("span", "", error.what), `, ${ago(error.ago_s)}`));
}

function endpoints({ upstreams }) {
  const rank = (each) => Object.keys(ENDPOINT_STATES).indexOf(each.state);
  return [heading("Upstreams", "by this replica's recent calls"), upstreams.map((upstream) => {
    const sorted = upstream.endpoints.toSorted((a, b) => rank(a) - rank(b));
    const [shown, more] = fold(`endpoints ${upstream.name}`, sorted, MAX_ENDPOINTS);
    return item(upstream.name, h("b", { title: upstream.url }, name(upstream.name)),
      [`${upstream.kind} · `, queueOf(upstream)], shown.map(endpoint), more);
  })];
}

function outcomes({ history }, view) {
  const totals = new Map();
  for (const [status, count] of history.flatMap((second) => Object.entries(second.failed))) {
    totals.set(status, (totals.get(status) ?? 0) + count);
  }
  const ranked = [...totals.keys()].sort((a, b) => totals.get(b) - totals.get(a));
  const named = ranked.slice(0, MAX_STATUSES).sort(), rest = ranked.slice(MAX_STATUSES);
  const free = ["red", "orange", "pink", "purple", "yellow", "blue"]
    .filter((paint) => !named.some((status) => STATUS_PAINTS[status] === paint));
  const countOf = (statuses) => history.map((second) => sum(statuses.map((status) => second.failed[status] ?? 0)));
  const failed = countOf(ranked);
  const series = [
    ...named.map((status) => ({ name: `${status}:`, paint: STATUS_PAINTS[status] ?? free.shift(), values: countOf([status]) })),
    ...(rest.length ? [{ name: "other:", paint: free.shift(), values: countOf(rest) }] : []),
    { name: "succeeded", paint: "green", values: history.map((second, at) => second.requests - failed[at]) },
  ];
  return [
    heading("Requests by status", "per second"),
    timeChart(view, history, series, { about: "Requests that failed, by status, and those that succeeded", style: "layer" }),
  ];
}

export const cards = { health, welcome, endpoints, outcomes };
