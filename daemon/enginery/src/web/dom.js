// Elements are built from nodes and never from markup, so outside text stays text.

const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

const el = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const shape = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Leaves what is unchanged alone, so that a selection and the focus outlast a refresh. */
function show(parent, ...children) {
  const wanted = [...el("div", {}, children).childNodes];
  wanted.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.isEqualNode(child)) return;
    else if (old.nodeType === Node.ELEMENT_NODE && old.cloneNode().isEqualNode(child.cloneNode())) show(old, ...child.childNodes);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

const table = (heads, rows) =>
  el("table", {},
    el("thead", {}, el("tr", {}, heads.map((head) => el("th", {}, head)))),
    el("tbody", {}, rows.map((cells) => el("tr", {}, cells.map((cell) => el("td", {}, cell ?? "–"))))));

const facts = (pairs, kind) =>
  el("dl", { class: kind }, pairs.filter(([, value]) => value).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))));

const card = (title, ...children) => el("div", { class: "card scroll" }, title && el("h2", {}, title), children);
const badge = (word, kind = word) => el("span", { class: `badge ${kind}` }, word);
const notice = (kind, message, hint) => el("div", { class: `notice ${kind}` }, message, hint && el("div", { class: "quiet" }, `hint: ${hint}`));
const code = (text) => (text ? el("code", {}, text) : null);
const commit = (hash) => code(hash?.slice(0, 12));
const figure = (value) => (value == null ? null : value >= 1e6 ? value.toExponential(2) : String(Number(value.toPrecision(3))));
const percent = (share) => (share == null ? null : `${(100 * share).toFixed(1)}%`);
const time = (at) => new Date(at).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

function size(bytes) {
  if (bytes == null) return null;
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
