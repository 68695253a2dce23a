// Who is waiting or failing, and why?

import { timeChart } from "./charts.js";
import { advice, fold, h, heading, item, name, note, table } from "./dom.js";
import { amount, counted, delay, listed, percent, period, short, sum } from "./format.js";

// A shorter wait is the ordinary one for a batch, and marks nobody as waiting.
const LONG_WAIT_MS = 1000;
const MIN_TENANTS = 6, MAX_FAILURES = 4, MAX_ROWS = 5;
const LANE_PAINTS = ["blue", "green", "purple", "pink"];

const failedOf = (tenant) => sum(tenant.recent.failures.map((each) => each.requests));
const isHeld = (tenant) => tenant.oldest_wait_ms >= LONG_WAIT_MS;
const troubleOf = (tenant) => (failedOf(tenant) ? 3 : isHeld(tenant) ? 2
  : tenant.recent.missed || tenant.recent.longest_wait_ms >= LONG_WAIT_MS ? 1 : 0);

function trouble(tenant) {
  const { failures, missed } = tenant.recent;
  return [
    isHeld(tenant) && h("p", "warn", `Has waited ${delay(tenant.oldest_wait_ms)} for ${tenant.waiting_for.join(" or ")}`),
    failures.map((each) => h("p", "bad", `${amount(each.requests)} failed. ${each.what} (${each.status})`)),
    missed > 0 && h("p", "warn", `${amount(missed)} missed the latency target`),
    troubleOf(tenant) === 1 && !missed && h("p", "quiet", "Had to wait earlier"),
  ];
}

function tokensOf({ input_tokens: input, output_tokens: output, estimated_tokens: estimated }) {
  const title = `${amount(input)} input, ${amount(output)} output and ${amount(estimated)} estimated`;
  return h("span", { title }, `${estimated ? "about " : ""}${amount(input + output + estimated)}`);
}

function tenants({ tenants: all }) {
  // Among the troubled, names keep rows still. The others stay in the order of their tokens.
  const sorted = all.toSorted((a, b) => troubleOf(b) - troubleOf(a) || (troubleOf(a) && a.name.localeCompare(b.name)));
  const troubled = all.filter(troubleOf).length;
  const [shown, more] = fold("tenants", sorted, Math.max(MIN_TENANTS, troubled));
  return [
    heading("Tenants", "in the last minute", all.length > 0 && (troubled
      ? `${troubled} of ${all.length} slowed or failing` : "none is slowed or failing")),
    all.length ? table(shown, (row) => row.name, [
      ["Name", (row) => name(row.name)],
      ...(troubled ? [["Trouble", trouble]] : []),
      ["Requests", (row) => amount(row.recent.requests), "number"],
      ["Queued", (row) => listed(row.queued) || "0", "number"],
      ["In calls", (row) => amount(row.unanswered), "number"],
      ["Longest wait", (row) => delay(Math.max(row.recent.longest_wait_ms, row.oldest_wait_ms)), "number"],
      ["All tokens", tokensOf, "number"],
    ]) : note("No request has been seen yet."),
    more,
  ];
}

function failures({ recent }) {
  const [shown, more] = fold("failures", recent.failures, MAX_FAILURES);
  return shown.length > 0 && [
    heading("Failures", "in the last minute"),
    shown.map((each) => item(`${each.status} ${each.code}`,
      [h("b", "", each.what), h("code", "", `${each.status} ${each.code ?? ""}`.trim())],
      `${counted(each.requests, "request")} (${percent(each.requests, recent.requests)})`, advice(each.advice))),
    more,
  ];
}

function wait({ history, recent }, view) {
  const paints = { p50: "green", p95: "purple", p99: "pink" };
  const series = Object.entries(paints).map(([rank, paint]) => (
    { name: rank, paint, values: history.map((second) => second.wait_ms[rank]) }));
  const minute = Object.keys(paints).map((rank) => `${rank} ${delay(recent.wait_ms[rank])}`).join(", ");
  const axisFormat = (ms) => (ms < 1000 ? `${ms} ms` : `${short(ms / 1000)} s`);
  return [
    heading("Added wait", "", recent.wait_ms.p50 != null && `last minute: ${minute}`),
    timeChart(view, history, series, { about: "Percentiles of the wait", style: "line", format: delay, axisFormat }),
  ];
}

// The deepest lanes, in the order of their names so that colours hold still, then the rest together.
function depth({ history }, view) {
  const lanes = new Map();
  history.forEach((second, at) => second.queued.forEach(([tenant, priority, count]) => {
    const lane = `${tenant} · ${priority}`;
    if (!lanes.has(lane)) lanes.set(lane, { name: lane, values: history.map(() => 0) });
    lanes.get(lane).values[at] += count;
  }));
  const ranked = [...lanes.values()].sort((a, b) => sum(b.values) - sum(a.values));
  const rest = ranked.splice(LANE_PAINTS.length);
  const series = ranked.sort((a, b) => a.name.localeCompare(b.name)).map((lane, at) => ({ ...lane, paint: LANE_PAINTS[at] }));
  if (rest.length || !series.length) {
    const values = history.map((_, at) => sum(rest.map((lane) => lane.values[at])));
    series.push({ name: rest.length ? "the rest" : "waiting", paint: "grey", values });
  }
  return [
    heading("Queue depth", "requests waiting"),
    timeChart(view, history, series, { about: "Waiting requests by tenant and priority", style: "layer" }),
  ];
}

const ratesOf = ({ rpm, tpm }, unit = "call") => [
  rpm && `${counted(rpm, unit)} a minute`, tpm && `${amount(tpm)} tokens a minute`].filter(Boolean);

function limitsOf({ name: upstream, limits: own, learned, in_flight: inFlight }) {
  const configured = [
    own.max_in_flight && `${amount(inFlight)} of ${amount(own.max_in_flight)} slots in use`,
    own.reserved_high && `${amount(own.reserved_high)} reserved for high priority`, ...ratesOf(own),
  ].filter(Boolean);
  return item(`upstream ${upstream}`, h("b", "", name(upstream)), "upstream",
    configured.length ? h("p", "", configured.join(" · ")) : note("No limit is configured."),
    learned.map((pace) => [
      pace.paused_s > 0 && h("p", "warn", `Calls with one key and model are paused for ${period(pace.paused_s)} more, after a 429.`),
      ratesOf(pace).length > 0 && h("p", "", `Calls with one key and model are held to ${ratesOf(pace).join(" and ")}`,
        h("span", "soft", pace.guessed ? " (guessed from 429s)" : " (from the upstream's headers)")),
    ]));
}

function limits({ upstreams, tenants: all }) {
  const limited = all.filter((each) => Object.values(each.quotas).some(Boolean))
    .sort((a, b) => troubleOf(b) - troubleOf(a) || a.name.localeCompare(b.name));
  const [shown, more] = fold("quotas", limited, MAX_ROWS);
  return [
    heading("Limits and pauses", "in force now"), upstreams.map(limitsOf),
    shown.map(({ name: tenant, quotas }) => item(`tenant ${tenant}`, h("b", "", name(tenant)), "tenant", h("p", "",
      [...ratesOf(quotas, "request"), quotas.max_in_flight && `${counted(quotas.max_in_flight, "call")} at once`]
        .filter(Boolean).join(" · ")))),
    more,
  ];
}

function targets({ tenants: all, upstreams, high_latency_ms: highMs }) {
  const judged = all.filter((each) => each.latency_ms || each.recent.met || each.recent.missed)
    .sort((a, b) => b.recent.missed - a.recent.missed || a.name.localeCompare(b.name));
  const [shown, more] = fold("targets", judged, MAX_ROWS);
  const met = ({ recent }) => (recent.met + recent.missed ? percent(recent.met, recent.met + recent.missed) : "–");
  return [
    heading("Latency targets", "in the last minute"),
    shown.length ? table(shown, (row) => row.name, [
      ["Tenant", (row) => name(row.name)],
      ["Target", (row) => (row.latency_ms ? delay(row.latency_ms) : `${delay(highMs)} if high`), "number"],
      ["Met", met, "number"],
      ["Missed", (row) => h("span", row.recent.missed ? "warn" : "", amount(row.recent.missed)), "number"],
    ]) : h("p", "item soft", `No request has had one. A request of high priority has ${delay(highMs)}, and a tenant's `,
      h("code", "", "latency_ms"), " applies to all of its requests."),
    more,
    upstreams.filter((each) => each.limits.latency_target_ms).map((each) => h("p", "item soft",
      "Calls to ", name(each.name), ` are kept short, to make way for a target of ${delay(each.limits.latency_target_ms)}.`)),
  ];
}

export const cards = { tenants, failures, wait, depth, limits, targets };
