// The frame that every table has.

import { h } from "./dom.js";

/**
 * @import { Child } from "./dom.js"
 * @typedef {{ key: string | number, cells: Child[] }} Row
 * @typedef {object} Extras
 * @property {string} empty What is said in place of no rows.
 * @property {Child} [note] What the rows are, beside the title.
 * @property {string | false} [caveat] Why rows may be missing.
 * @property {Child} [control]
 */

/** @param {string} title @param {string[]} columns @param {Row[]} rows @param {Extras} extras */
export function table(title, columns, rows, { empty, note, caveat, control }) {
  const id = title.toLowerCase();
  const head = columns.map((name) => h("th", { scope: "col" }, name));
  // On a phone a row is a block, in which each cell shows its column's name.
  const cell = (/** @type {Child} */ content, /** @type {number} */ at) =>
    h("td", { "data-column": columns[at] }, content);
  const body = rows.map(({ key, cells }) => h("tr", { key }, cells.map(cell)));
  return h(
    "section",
    { key: id, id },
    h("header", {}, h("h2", {}, title, " ", h("small", {}, note)), control),
    caveat && h("p.caveat", { role: "status" }, caveat),
    h(
      "div.panel.rows",
      { tabindex: 0, role: "group", "aria-label": title },
      rows.length
        ? h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body))
        : h("p.empty", {}, empty),
    ),
  );
}

/** A cell's second line. @param {Child} text */
export function aside(text) {
  return text ? h("small", {}, text) : null;
}
