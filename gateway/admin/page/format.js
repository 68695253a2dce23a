// Numbers and times, in words.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const plain = new Intl.NumberFormat("en");

export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const short = (value) => compact.format(value);

export function amount(value) {
  if (value == null) return "–";
  const size = Math.abs(value);
  return size >= 1e5 ? short(value) : plain.format(+value.toFixed(size < 10 ? 1 : 0));
}

export const counted = (count, noun) => `${amount(count)} ${noun}${count === 1 ? "" : "s"}`;
// Rounded down, so that 100% means all.
export const percent = (part, whole) => `${Math.floor((1000 * part) / whole) / 10}%`;

export function delay(ms) {
  if (ms == null) return "–";
  return ms < 1000 ? `${amount(ms)} ms` : `${plain.format(+(ms / 1000).toPrecision(3))} s`;
}

export function period(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([s]) => seconds >= 2 * s) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

export const ago = (seconds) => (seconds < 1 ? "just now" : `${period(seconds)} ago`);
export const clock = (ms) => new Date(ms).toLocaleTimeString();
export const megabytes = (bytes) => `${amount(bytes / 2 ** 20)} MB`;

// As in "3 full, 2 waited".
export const listed = (counts) => Object.entries(counts).filter(([, count]) => count)
  .map(([name, count]) => `${amount(count)} ${name.replaceAll("_", " ")}`).join(", ");
