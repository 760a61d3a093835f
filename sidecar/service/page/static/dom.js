// Makes elements, and brings the page up to date with them. A string only ever becomes text, never markup.

const SVG_TAGS = new Set(["svg", "g", "rect", "line", "path", "circle", "text", "title"]);

/** `h("td.number", { title }, "12")`. The attributes may be left out, and so may any child, by being false or null. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "onclick") element.onclick = value;
    else if (isGiven(value)) element.setAttribute(name, value);
  }
  element.append(...rest.flat(Infinity).filter(isGiven));
  return element;
}

const isGiven = (value) => value !== null && value !== undefined && value !== false;

/** Changes only what differs, so that focus and selected text outlive an update. */
export function update(element, ...children) {
  const focused = document.activeElement;
  updateChildren(element, h("div", children));
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true }); // its row has moved
}

// A `data-key` ties an element to its subject, so a button never comes to stand for another caller.
const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? node.getAttribute?.("class")}`;

function updateChildren(element, wanted) {
  const unused = [...element.childNodes];
  const children = [...wanted.childNodes].map((child) => {
    const index = unused.findIndex((old) => identity(old) === identity(child));
    return index < 0 ? child : updated(unused.splice(index, 1)[0], child);
  });
  for (const old of unused) old.remove();
  children.forEach((child, index) => {
    if (element.childNodes[index] !== child) element.insertBefore(child, element.childNodes[index] ?? null);
  });
}

function updated(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return node;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  node.onclick = wanted.onclick;
  updateChildren(node, wanted);
  return node;
}
