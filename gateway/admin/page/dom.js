// Building and updating the page. Callers choose many of the names on it, so strings only ever
// become text nodes.

const present = (children) => children.flat(Infinity).filter(Boolean);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) if (value) node.setAttribute(name, value);
  node.append(...present(children));
  return node;
}

// The second argument is a class, or an object of attributes.
export const h = (tag, attributes, ...children) => fill(
  document.createElement(tag), typeof attributes === "string" ? { class: attributes } : attributes, children);

export const shape = (tag, attributes, ...children) => fill(
  document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// Changes only what differs, so that a selection and the focus outlast a refresh.
export function update(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(identity(node))) spare.set(identity(node), []);
    spare.get(identity(node)).push(node);
  }
  const kept = wanted.map((node) => {
    const old = spare.get(identity(node))?.shift();
    return old ? match(old, node) : node;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  kept.forEach((node, at) => {
    if (parent.childNodes[at] !== node) parent.insertBefore(node, parent.childNodes[at] ?? null);
  });
}

function match(old, wanted) {
  if (old.isEqualNode(wanted)) return old;
  if (old instanceof Text) return Object.assign(old, { data: wanted.data });
  for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of wanted.attributes) old.setAttribute(name, value);
  update(old, ...wanted.childNodes);
  return old;
}

export const name = (text) => h("bdi", "", text);
export const note = (...children) => h("p", "soft", children);
export const heading = (title, about, end) => h("div", "head",
  h("h3", "", title), about && h("span", "soft", about), end && h("span", "soft end", end));

// An entry of a list: a title, something at its right, and lines below.
export const item = (key, title, end, ...below) => h("div", { class: "item", "data-key": key },
  h("div", "head", title, end && h("span", "soft end", end)), below);

// Advice, with its settings and commands set as code.
export function advice(text) {
  const parts = text.split(/(BATCHGATE_[A-Z_]+(?:=\w+)?|X-Batchgate-Mode: \w+|`[^`]+`)/);
  return text && note(parts.map((part, at) => (at % 2 ? h("code", "", part.replaceAll("`", "")) : part)));
}

// A column is a heading, a function from a row to its cell, and perhaps a class.
export function table(rows, keyOf, columns) {
  const cells = (row) => columns.map(([label, cell, kind]) => h("td", { class: kind, "data-label": label }, cell(row)));
  return h("table", "",
    h("thead", "", h("tr", "", columns.map(([label, , kind]) => h("th", { class: kind, scope: "col" }, label)))),
    h("tbody", "", rows.map((row) => h("tr", { "data-key": keyOf(row) }, cells(row)))));
}

const expanded = new Set();

export const toggle = (list) => expanded.delete(list) || expanded.add(list);

// The first rows of a long list, and a button that shows the rest.
export function fold(list, rows, count) {
  if (rows.length <= count) return [rows, null];
  const isOpen = expanded.has(list);
  const button = h("button", { "data-list": list, "aria-expanded": `${isOpen}` },
    isOpen ? "Show fewer" : `Show all ${rows.length}`);
  return [isOpen ? rows : rows.slice(0, count), button];
}
