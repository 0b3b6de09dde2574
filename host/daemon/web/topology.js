// The picture of the node: who holds which card, how it is, and how the cards are joined.

import { h } from "./dom.js";
import { fabric } from "./fabric.js";
import { CARD, CELL, layout, WIDTH } from "./layout.js";
import { cut, holder as nameOf, podOrUser } from "./words.js";

/**
 * @import { Device } from "./api.js"
 * @import { Fabric, Hub, Wire } from "./fabric.js"
 * @import { Box, Seat } from "./layout.js"
 * @import { Card, Scene } from "./scene.js"
 * @typedef {(card: Card) => Seat} Seats
 */

const HUB_WIDTH = 22;

/** @param {Scene} scene */
export function topology(scene) {
  if (!scene.cards.length) return null;
  const joins = fabric(scene.cards, scene.copy.topology);
  const plan = layout(scene.cards, joins.switches);
  const seat = (/** @type {Card} */ card) => /** @type {Seat} */ (plan.seats.get(card));
  const counts = [
    ...joins.wires.map((wire) => wire.count),
    ...joins.hubs.flatMap((hub) => [...hub.spokes.values()]),
  ];
  const widest = Math.max(1, ...counts);
  const width = (/** @type {number} */ count) => Math.max(1, Math.min(1.75, 5 / widest) * count);
  const brackets = joins.switches.flatMap((cards) => bracket(cards.map(seat)));
  const hubs = joins.hubs.map((it, at) =>
    hub(scene, it, seat, width, (at + 1) / (joins.hubs.length + 1)),
  );
  return h(
    "section",
    { key: "topology", id: "topology" },
    h("h2", {}, "Topology"),
    h(
      "div.panel",
      {},
      h(
        "svg.picture",
        {
          viewBox: `-1 -1 ${WIDTH + 2} ${plan.height + 2}`,
          role: "img",
          "aria-label": "The devices and their links. Each device's details list them in words.",
        },
        plan.frames.map(({ title, ...box }) => [
          h("rect.frame", { ...box, rx: 8 }),
          h("text.frame-title", { x: box.x + 16, y: box.y + 16 }, title),
        ]),
        h("g", { key: "switches" }, brackets),
        h("g", { key: "wires" }, wires(scene, joins.wires, seat, width)),
        h("g", { key: "spokes" }, ...hubs.map((hub) => hub.spokes)),
        h("g", { key: "hubs" }, ...hubs.map((hub) => hub.body)),
        scene.cards.map((it) => card(scene, it, seat(it))),
      ),
      legend(scene, joins, width, brackets.length > 0),
    ),
  );
}

/** @param {Scene} scene @param {Card} card @param {Seat} seat */
function card(scene, { id, label, first, parts }, { side, ...box }) {
  const { x, y } = box;
  if (!parts.length) {
    const [holder, ...others] = scene.holders(first);
    const [mark] = scene.marks(first);
    const more = others.length ? ` +${others.length}` : "";
    const who = holder && cut(`${holder.id} ${podOrUser(holder)}`, 14 - more.length) + more;
    const waiter = scene.keptFor(first);
    const unheld = waiter ? cut(`kept for ${waiter}`, 14) : scene.isFree(first) && "free";
    return device(scene, first, box, [
      h("text.name", { x: x + 8, y: y + 17 }, cut(label.replace(/\.[^/]*/, ""), 12)),
      h("text", { x: x + 8, y: y + 33 }, who ?? mark?.word ?? unheld),
      mark && h("text.sign", { x: x + box.width - 12, y: y + 17 }, mark.sign),
    ]);
  }
  const cell = (/** @type {Device} */ part, /** @type {number} */ at) => {
    const left = x + 5 + (at % CELL.across) * CELL.width;
    const top = y + CARD.title + Math.floor(at / CELL.across) * CELL.height;
    const box = { x: left, y: top, width: CELL.width - 2, height: CELL.height - 2 };
    const [mark] = scene.marks(part);
    // There is room for one thing: what is wrong, or else the end of its lease's number.
    const text = mark?.sign ?? String(part.leases[0] ?? "").slice(-3);
    const place = { x: left + box.width / 2, y: top + 15 };
    return device(scene, part, box, [h(mark ? "text.sign" : "text.cell", place, text)]);
  };
  return h(
    "g",
    { key: id },
    h("rect.shell", { ...box, rx: 6 }),
    h("text.name", { x: x + 8, y: y + 16 }, cut(label, 14)),
    parts.map(cell),
  );
}

/** @param {Scene} scene @param {Device} it @param {Box} box @param {import("./dom.js").Child} text */
function device(scene, it, box, text) {
  const holders = scene.holders(it).map((lease) => `lease ${lease.id} (${nameOf(lease)})`);
  const marks = scene.marks(it).map((mark) => mark.word);
  return h(
    "g.device",
    { key: it.id, class: scene.look(it), "data-device": it.id },
    h("title", {}, [it.label, ...holders, ...marks].join(", ")),
    h("rect", { ...box, rx: box.height < CARD.height ? 3 : 6 }),
    text,
  );
}

/** The classes of a link, which has a lease's colour if that has both ends. @param {Scene} scene @param {Card[][]} pairs */
function look(scene, pairs) {
  const leases = (/** @type {Card} */ card) =>
    [card.first, ...card.parts].flatMap((device) => scene.holders(device));
  const shared = pairs.flatMap(([a, b]) => leases(a).filter((it) => leases(b).includes(it)));
  if (!scene.chosen) return shared.length ? `held ${scene.colour(shared[0])}` : "";
  return shared.includes(scene.chosen) ? `held ${scene.colour(scene.chosen)}` : "dimmed";
}

/** Where a card faces the other column. @param {Seat} seat */
function edge(seat) {
  return seat.side ? seat.x : seat.x + seat.width;
}

/** @param {Scene} scene @param {Wire[]} all @param {Seats} seat @param {(count: number) => number} width */
function wires(scene, all, seat, width) {
  /** A card's wires leave it side by side, in an order in which its own do not cross. */
  const port = (/** @type {Card} */ card, /** @type {Wire} */ wire) => {
    const here = seat(card);
    const rank = (/** @type {Wire} */ { a, b }) => {
      const there = seat(a === card ? b : a);
      const down = there.y - here.y;
      return there.side === here.side ? Math.sign(down) * 1e6 - down : down;
    };
    const own = all
      .filter(({ a, b }) => a === card || b === card)
      .sort((a, b) => rank(a) - rank(b));
    return [edge(here), here.y + (here.height * (own.indexOf(wire) + 1)) / (own.length + 1)];
  };
  return all.map((wire) => {
    const [[x1, y1], [x2, y2]] = [port(wire.a, wire), port(wire.b, wire)];
    const reach = Math.min(14 + Math.abs(y2 - y1) * 0.42, 95);
    const bend = x1 === x2 ? x1 + (seat(wire.a).side ? -reach : reach) : WIDTH / 2;
    return h(
      "path.wire",
      {
        class: look(scene, [[wire.a, wire.b]]),
        d: `M${x1} ${y1}C${bend} ${y1} ${bend} ${y2} ${x2} ${y2}`,
        "stroke-width": width(wire.count),
      },
      h("title", {}, `${wire.a.label} to ${wire.b.label}: ${wire.kind} ×${wire.count}`),
    );
  });
}

/**
 * @param {Scene} scene @param {Hub} hub @param {Seats} seat @param {(count: number) => number} width
 * @param {number} across Its place between the columns, from 0 to 1.
 */
function hub(scene, { label, kind, spokes }, seat, width, across) {
  const x = WIDTH / 2 + (across - 0.5) * 130;
  const cards = [...spokes.keys()];
  const level = (/** @type {Card} */ card) => seat(card).y + seat(card).height * across;
  const [top, bottom] = [Math.min(...cards.map(level)), Math.max(...cards.map(level))];
  const text = cut(label, 24);
  const [y, height] = [(top + bottom) / 2, Math.max(bottom - top + 24, 7 * text.length)];
  const spoke = (/** @type {[Card, number]} */ [card, count]) =>
    h(
      "path.wire",
      {
        class: look(
          scene,
          cards.filter((other) => other !== card).map((other) => [card, other]),
        ),
        d: `M${edge(seat(card))} ${level(card)}H${x}`,
        "stroke-width": width(count),
      },
      h("title", {}, `${card.label}: ${kind} ×${count}`),
    );
  const box = { x: x - HUB_WIDTH / 2, y: y - height / 2, width: HUB_WIDTH, height, rx: 11 };
  const body = h(
    "g.hub",
    {},
    h("rect", box),
    h("text", { transform: `translate(${x + 4} ${y}) rotate(-90)` }, text),
  );
  return { body, spokes: [...spokes].map(spoke) };
}

/** On the outer side of cards that share a PCIe switch. @param {Seat[]} seats */
function bracket(seats) {
  const sides = [...Map.groupBy(seats, (seat) => seat.side)].filter(([, it]) => it.length > 1);
  return sides.map(([side, seats]) => {
    const [x, out] = side ? [seats[0].x + seats[0].width, 8] : [seats[0].x, -8];
    const levels = seats.map((seat) => seat.y + seat.height / 2);
    const teeth = levels.map((y) => `M${x} ${y}h${out}`).join("");
    const d = `${teeth}M${x + out} ${Math.min(...levels)}V${Math.max(...levels)}`;
    return h("path.switch", { d }, h("title", {}, "Behind one PCIe switch"));
  });
}

/** @param {Scene} scene @param {Fabric} joins @param {(count: number) => number} width @param {boolean} brackets */
function legend(scene, { wires, hubs }, width, brackets) {
  const spokes = hubs.flatMap(({ kind, spokes }) =>
    [...spokes.values()].map((count) => ({ kind, count })),
  );
  const links = [...wires, ...spokes].sort((a, b) => a.count - b.count);
  const kinds = new Map(links.map(({ kind, count }) => [`${kind} ×${count}`, count]));
  const marks = scene.leasable.flatMap((device) => scene.marks(device).slice(0, 1));
  const signs = new Map(marks.map((mark) => [mark.word, mark]));
  const sample = (/** @type {import("./dom.js").Shape} */ path, /** @type {string} */ name) =>
    h("li", { key: name }, h("svg", { viewBox: "0 0 20 12", "aria-hidden": "true" }, path), name);
  return h(
    "ul.legend",
    {},
    [...kinds].map(([name, count]) =>
      sample(h("path.wire", { d: "M0 6h20", "stroke-width": width(count) }), name),
    ),
    brackets && sample(h("path.switch", { d: "M15 1h-7v10h7" }), "PCIe switch"),
    [...signs].map(([word, { sign, tone }]) => h("li", { class: tone }, h("b", {}, sign), word)),
    scene.holding.length > 0 && h("li", { key: "numbers" }, "numbers are leases"),
  );
}
