// Charts, as SVG. A view has a chart's `width`, the `pointer`'s place in it, and the time `atMs`
// at which the figures were fetched.

import { h, name, shape } from "./dom.js";
import { amount, clock, period, short } from "./format.js";

const HEIGHT = 132, LEFT = 50, TOP = 14, BOTTOM = HEIGHT - 20;

const label = (x, y, text, anchor = "middle") => shape("text", { x, y, "text-anchor": anchor }, text);

// The function from a value to its height, and the grid.
function axis(width, highest, format = short) {
  const rough = Math.max(highest, 2) / 3, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(1, [1, 2, 5, 10].find((each) => each * power >= rough) * power);
  const steps = Math.ceil(Math.max(highest, 2) / step);
  const y = (value) => +(BOTTOM - (value / (steps * step)) * (BOTTOM - TOP)).toFixed(1);
  const grid = Array.from({ length: steps + 1 }, (_, at) => [
    shape("line", { x1: LEFT, x2: width, y1: y(at * step), y2: y(at * step) }),
    label(LEFT - 6, y(at * step) + 4, format(at * step), "end"),
  ]);
  return [y, grid];
}

function paths({ tops, below, paint }, xs, y, style) {
  // "h0" makes a dot of a lone second between two quiet ones.
  const line = tops.map((value, at) => (value == null ? ""
    : tops[at - 1] == null ? `M${xs[at]},${y(value)}h0` : `L${xs[at]},${y(value)}`)).join("");
  const back = below.map((value, at) => `L${xs[at]},${y(value)}`).reverse().join("");
  return [
    style !== "line" && shape("path", { class: `${style} ${paint}`, d: line + back }),
    style !== "layer" && shape("path", { class: `line ${paint}`, d: line }),
  ];
}

// Each series has a name, a paint, and a value (or null) for each second of the history.
// The style is "line", "area" or "layer", which stacks them.
export function timeChart(view, history, series, { about, style, format = amount, axisFormat }) {
  const spanS = Math.max(60, Math.ceil((history.length - 1) / 60) * 60);
  const newest = history.at(-1)?.ago_s ?? 0;
  const xOf = (agoS) => +(LEFT + (view.width - LEFT - 2) * Math.max(0, 1 - agoS / spanS)).toFixed(1);
  const xs = history.map((second) => xOf(second.ago_s - newest));
  let floor = xs.map(() => 0);
  const layers = series.map((each) => {
    const below = floor, tops = each.values.map((value, at) => (value == null ? null : value + below[at]));
    if (style === "layer") floor = tops;
    return { ...each, below, tops };
  });
  const [y, grid] = axis(view.width, Math.max(0, ...layers.flatMap((layer) => layer.tops)), axisFormat);
  const isPointed = view.pointer != null && xs.length > 0;
  const at = isPointed ? xs.findLastIndex((x, index) => !index || x <= view.pointer) : xs.length - 1;
  const times = [[spanS, "start"], [spanS / 2, "middle"], [0, "end"]];
  return [
    h("div", "legend",
      h("time", "", isPointed ? `At ${clock(view.atMs - 1000 * history[at].ago_s)}` : "Last second"),
      series.map((each) => h("span", "", h("i", each.paint), name(each.name), " ", h("b", "", format(each.values[at]))))),
    shape("svg", { role: "img", "aria-label": about }, grid,
      times.map(([agoS, anchor]) => label(xOf(agoS), HEIGHT - 3, agoS ? `${period(agoS)} ago` : "now", anchor)),
      xs.length > 0 && layers.map((layer) => paths(layer, xs, y, style)),
      isPointed && shape("line", { class: "cursor", x1: xs[at], x2: xs[at], y1: TOP, y2: BOTTOM })),
  ];
}

// Each bar has a label, a shorter one for when there is little room, a value and a paint.
export function barChart({ width }, bars, about) {
  const [y, grid] = axis(width, Math.max(...bars.map((bar) => bar.value))), slot = (width - LEFT) / bars.length;
  return shape("svg", { role: "img", "aria-label": about }, grid, bars.map((bar, at) => {
    const x = LEFT + slot * (at + 0.5), height = Math.max(1, BOTTOM - y(bar.value));
    const box = { class: bar.paint, x: x - slot * 0.33, y: BOTTOM - height, width: slot * 0.66, height, rx: 2 };
    return [
      label(x, HEIGHT - 3, slot < 55 ? bar.shortLabel : bar.label),
      bar.value > 0 && [shape("rect", box), label(x, BOTTOM - height - 4, amount(bar.value))],
    ];
  }));
}
