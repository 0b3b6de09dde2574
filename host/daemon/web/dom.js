// Views describe elements, and `patch` changes only what differs. So scroll, selection and focus
// outlast an update, and a string can only ever become text.

/**
 * @typedef {Record<string, string | number | boolean | null | undefined>} Attributes
 * @typedef {{ tag: string, attributes: Attributes, children: (Shape | string)[] }} Shape
 * @typedef {Shape | string | number | false | null | undefined | Children} Child
 * @typedef {Child[]} Children
 */

const SVG = "http://www.w3.org/2000/svg";

/** Controls, and what turns round the words after it. They are spelt out, as in the terminal. */
const STEERS = /(?!\n)[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu;
const spelt = (/** @type {string} */ letter) => `\\u{${letter.charCodeAt(0).toString(16)}}`;

/** What each element was last made from. @type {WeakMap<Node, Shape>} */
const shapes = new WeakMap();

/**
 * The attribute `key` tells an element from its siblings. One like `--width` sets a CSS variable.
 * @param {string} name A tag, and classes after dots.
 * @param {Attributes} attributes
 * @param {Children} children
 * @returns {Shape}
 */
export function h(name, attributes, ...children) {
  const [tag, ...classes] = name.split(".");
  const all = [...classes, attributes.class].filter(Boolean).join(" ");
  return { tag, attributes: { ...attributes, class: all || null }, children: flatten(children) };
}

/** @param {Child} child @returns {(Shape | string)[]} */
function flatten(child) {
  if (Array.isArray(child)) return child.flatMap(flatten);
  if (typeof child === "number") return [String(child)];
  if (!child) return [];
  return [typeof child === "string" ? child.replace(STEERS, spelt) : child];
}

/** @param {Shape | string | undefined} shape */
function identity(shape) {
  if (typeof shape !== "object") return "";
  return `${shape.tag} ${shape.attributes.key ?? ""}`;
}

/** @param {Element} parent @param {Child} content */
export function patch(parent, content) {
  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  for (const node of parent.childNodes) {
    const name = identity(shapes.get(node));
    spare.set(name, [...(spare.get(name) ?? []), node]);
  }
  const wanted = flatten(content).map((shape) => ({
    shape,
    node: spare.get(identity(shape))?.shift() ?? create(parent, shape),
  }));
  // These go first: a node that had to move past one would lose its focus and selection.
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const { shape, node } of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    if (typeof shape !== "string") update(/** @type {Element} */ (node), shape);
    else if (node.nodeValue !== shape) node.nodeValue = shape;
  }
}

/** @param {Element} parent @param {Shape | string} shape */
function create(parent, shape) {
  if (typeof shape === "string") return document.createTextNode(shape);
  return document.createElementNS(shape.tag === "svg" ? SVG : parent.namespaceURI, shape.tag);
}

/** @param {Element} element @param {Shape} shape */
function update(element, shape) {
  const before = shapes.get(element)?.attributes ?? {};
  for (const name of Object.keys({ ...before, ...shape.attributes })) {
    const value = shape.attributes[name];
    if (name === "key" || value === before[name]) continue;
    const isUnset = value === false || value === null || value === undefined;
    // The page's policy forbids the attribute `style`.
    if (name.startsWith("--") && element instanceof HTMLElement) {
      element.style.setProperty(name, isUnset ? "" : String(value));
    } else if (isUnset) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : String(value));
  }
  shapes.set(element, shape);
  patch(element, shape.children);
  // Once the reader has changed a control, it ignores its attribute.
  if (element instanceof HTMLInputElement || element instanceof HTMLSelectElement) {
    const value = String(shape.attributes.value);
    if (element.value !== value) element.value = value;
  }
}
