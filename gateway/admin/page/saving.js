// What is it saving?

import { barChart, timeChart } from "./charts.js";
import { h, heading, note } from "./dom.js";
import { amount, counted, listed, percent } from "./format.js";

const MIN_BARS = 7;

const tile = (title, figure, about, tone = "") => h("div", "card", note(title), h("p", `figure ${tone}`, figure), note(about));

function tiles({ totals, recent }) {
  const { calls_saved: calls, tokens_saved: tokens } = totals, { hit = 0, miss = 0 } = totals.cache;
  const share = calls > 0 ? `${percent(calls, calls + totals.calls)} of calls, ` : "";
  return [
    tile("Requests per call, last minute", amount(recent.requests_per_call),
      `${amount(recent.answered)} answered with ${counted(recent.calls, "call")}`),
    tile("Calls saved so far", amount(calls), `${share}net of retries`, calls > 0 ? "good" : calls < 0 ? "warn" : ""),
    tokens < 0 ? tile("Tokens saved, estimated", amount(tokens), "merging and audits cost more than they saved", "warn")
      : tile("Tokens saved, estimated", amount(tokens), "by composite prompts and the cache"),
    tile("Cache hits", hit + miss ? percent(hit, hit + miss) : "–",
      hit + miss ? `${amount(hit)} of ${counted(hit + miss, "item")}` : "nothing has been looked up"),
  ];
}

function flow({ history }, view) {
  const series = [
    { name: "requests", paint: "blue", values: history.map((second) => second.requests_per_s) },
    { name: "calls", paint: "orange", values: history.map((second) => second.calls_per_s) },
  ];
  return [
    heading("Requests in, calls out", "per second"),
    timeChart(view, history, series, { about: "Requests and upstream calls per second", style: "area" }),
  ];
}

function sizes({ recent: { batch_sizes: all }, totals }, view) {
  const bars = all.slice(0, Math.max(MIN_BARS, all.findLastIndex((size) => size.calls) + 1)).map(({ from, to, calls }) => {
    const exact = to === 1 ? "alone" : from === to ? `${to}` : !to && `${from}+`;
    return { label: exact || `${from}–${to}`, shortLabel: exact || `≤${to}`, value: calls, paint: to === 1 ? "grey" : "orange" };
  });
  return [
    heading("Batch sizes", "calls in the last minute, by requests carried"),
    barChart(view, bars, "Calls by batch size"),
    listed(totals.flushes) && note(`Why batches were sent, so far: ${listed(totals.flushes)}.`),
    listed(totals.fallbacks) && note(`Why work was sent again, so far: ${listed(totals.fallbacks)}.`),
  ];
}

export const cards = { tiles, flow, sizes };
