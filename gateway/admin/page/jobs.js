// Batches and deferred requests.

import { fold, h, heading, name, note, table } from "./dom.js";
import { ago, amount, counted, listed, megabytes, period } from "./format.js";

const MAX_BATCHES = 6;
const TONES = { completed: "good", failed: "bad", expired: "bad", cancelled: "quiet" };

function progress({ total, completed, failed }) {
  return [
    h("progress", { max: total || 1, value: `${completed + failed}` }),
    note(`${amount(completed + failed)} of ${counted(total, "line")}`, failed > 0 && h("span", "bad", `, ${amount(failed)} failed`)),
  ];
}

function timing({ total, completed, failed, lines_per_s: rate, ended_ago_s: endedS, expires_in_s: expiresS }) {
  if (expiresS == null) return `ended ${ago(endedS)}`;
  const leftS = rate ? (total - completed - failed) / rate : null;
  if (leftS != null && leftS <= expiresS) return `about ${period(Math.ceil(leftS))} left`;
  return h("span", leftS ? "warn" : "", `expires in ${period(Math.max(0, expiresS))}`);
}

function jobs({ jobs: all }) {
  if (!all) return null;
  const [shown, more] = fold("jobs", all.batches, MAX_BATCHES), { store } = all;
  const facts = [
    `${counted(all.lines_waiting, "line")} waiting`,
    all.deferred_waiting > 0 && `${counted(all.deferred_waiting, "deferred request")} among them`,
    listed(all.provider_batches) && `provider batches: ${listed(all.provider_batches)}`,
  ];
  return [
    heading("Jobs", facts.filter(Boolean).join(" · "), store.up
      ? `${store.kind}: ${megabytes(store.held_bytes)} of ${megabytes(store.max_bytes)}`
      : h("span", "bad", "The store cannot be reached, so these figures are old")),
    shown.length ? table(shown, (row) => row.id, [
      ["Batch", (row) => [h("code", "", row.id), note(name(row.tenant), " · ", name(row.endpoint))]],
      ["Progress", progress],
      ["Status", (row) => h("span", TONES[row.status] ?? "", statusOf(row)), "number"],
      ["Time", timing, "number"],
    ]) : h("p", "item soft", "No batch has been submitted."),
    more,
  ];
}

const statusOf = ({ status, error }) => `${status}${error ? `: ${error}` : ""}`.replaceAll("_", " ");

export const cards = { jobs };
