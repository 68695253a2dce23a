// What should I change?

import { advice, fold, h, heading, item, name, note, table } from "./dom.js";
import { ago, amount, counted, delay, listed, percent, period } from "./format.js";

const MAX_DETAILS = 8, MAX_ROWS = 5;

const detail = (each) => h("div", { class: "detail", "data-key": each.detail },
  h("div", "head", h("code", "", each.detail), h("span", "soft end", `${counted(each.requests, "request")} so far`)),
  advice(each.advice));

function cause(row) {
  const when = row.merge_keys ? (row.current ? "happening now" : `last seen ${ago(row.last_seen_s)}`)
    : row.current ? `${counted(row.recent_requests, "request")} in the last minute` : `${counted(row.requests, "request")} earlier`;
  return item(`${row.cause} ${row.name}`, h("b", !row.current ? "quiet" : row.merge_keys ? "warn" : "", row.what), when,
    advice(row.advice), row.details?.slice(0, MAX_DETAILS).map(detail));
}

function why({ not_merged: rows, used }) {
  const current = rows.filter((row) => row.current);
  const [shown, more] = fold("why", [...current, ...rows.filter((row) => !row.current)], Math.max(current.length, 2));
  const nothing = used ? "No request has had to go alone."
    : "When a header or a field keeps requests apart, it is named here, with what to change.";
  return [heading("Why requests did not merge"), rows.length ? shown.map(cause) : h("p", "item soft", nothing), more];
}

function decision(each) {
  const cost = `A call takes ${delay(each.fixed_ms)}, and ${delay(1000 * each.token_ms)} more for each 1,000 tokens.`;
  const workers = each.workers ? `The upstream seems to work on ${counted(each.workers, "call")} at once.`
    : "No limit to the upstream's workers has been seen.";
  return item(each.key,
    [h("b", "", each.steps_aside ? "Stepping aside" : "Merging"), h("span", "soft", name(each.upstream), ` · ${each.kind}`)],
    `from ${counted(each.calls, "call")}`,
    h("p", "", each.steps_aside && "Merging would be slower, so requests go alone unless they have to queue. ",
      each.max_calls > 0 && `It holds requests while ${counted(each.max_calls, "call")} ${each.max_calls === 1 ? "is" : "are"} in flight.`),
    note(`${cost} ${workers}`));
}

function controller({ upstreams, adaptive }) {
  const all = upstreams.flatMap(({ name: upstream, controllers }) => controllers.map(
    (each, at) => ({ ...each, upstream, key: `${upstream} ${at}` })));
  const [shown, more] = fold("controllers", all, 3);
  const nothing = adaptive ? "It learns from calls that could be merged, and none has succeeded yet."
    : "It is off. A batch goes when it is full, or after BATCHGATE_MAX_WAIT_MS.";
  return [
    heading("What the controller has decided", "for each model and route"),
    shown.length ? shown.map(decision) : h("div", "item", advice(nothing)), more,
  ];
}

function verdict({ state, evidence, drift_ends_in_s: leftS }) {
  if (state === "stopped") return h("span", "warn", `Drift: unmerged for ${period(leftS)} more`);
  if (state === "drifting") return h("span", "warn", "Drift: still merged, as asked");
  return evidence > 0 ? `No drift so far (evidence ${percent(evidence, 1)})` : "No drift";
}

function audits({ audits: { rate, subjects, skipped } }) {
  if (!rate) return null;
  const [shown, more] = fold("audits", subjects, MAX_ROWS);
  return [
    heading("Audits", `${+(100 * rate).toPrecision(3)}% of merged requests are also sent alone, and compared`,
      listed(skipped) && `skipped: ${listed(skipped)}`),
    shown.length ? table(shown, (row) => [row.upstream, row.tenant, row.model, row.kind, row.prompt].join(" "), [
      ["Tenant", (row) => name(row.tenant)],
      ["Requests", (row) => [name(row.model), h("span", "soft", ` ${row.mode} ${row.kind} ${row.prompt ?? ""}`)]],
      ["Finding", verdict],
      ["Agreed", (row) => amount(row.agreed), "number"],
      ["Differed", (row) => amount(row.differed), "number"],
      ["Noisy", (row) => amount(row.noisy), "number"],
    ]) : h("p", "item soft", "No merged request has been audited yet."),
    more,
  ];
}

export const cards = { why, controller, audits };
