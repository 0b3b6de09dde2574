// Sets cards in two columns with the links between them, which fits a phone and grows downwards.

import { sum } from "./chart.js";

/** @import { Card } from "./scene.js" */

/**
 * @typedef {{ x: number, y: number, width: number, height: number }} Box
 * @typedef {Box & { side: number }} Seat The side is 0 on the left, and 1 on the right.
 * @typedef {{ seats: Map<Card, Seat>, frames: (Box & { title: string })[], height: number }} Layout
 */

export const WIDTH = 420;
export const CARD = { width: 118, height: 42, title: 22 };
export const CELL = { across: 4, width: 27.5, height: 24 };
const FRAME = { outer: 16, inner: 6, title: 24, gap: 8 };

/** @param {Card[]} cards @param {Card[][]} switches @returns {Layout} */
export function layout(cards, switches) {
  // Cards behind one PCIe switch sit together.
  const clusters = Map.groupBy(cards, (card) => switches.find((it) => it.includes(card)) ?? card);
  const numa = Map.groupBy([...clusters.values()].flat(), (card) => card.first.numa_node);
  const groups = [...numa].sort(([a], [b]) => (a ?? 2 ** 32) - (b ?? 2 ** 32));
  const title = (/** @type {number | null} */ node) =>
    node === null ? "NUMA node unknown" : `NUMA node ${node}`;
  /** @type {Layout} */
  const plan = { seats: new Map(), frames: [], height: 0 };

  if (groups.length === 1) {
    const [[node, all]] = groups;
    const blocks = clusters.size > 1 ? [...clusters.values()] : all.map((card) => [card]);
    const ends = halves(blocks, tall).map((half, side) => stack(plan, half.flat(), side, 0));
    plan.height = Math.max(...ends);
    plan.frames.push({ x: 0, y: 0, width: WIDTH, height: plan.height, title: title(node) });
    return plan;
  }
  const width = FRAME.outer + CARD.width + FRAME.inner;
  for (const [side, half] of halves(groups, ([, group]) => tall(group)).entries()) {
    let y = 0;
    for (const [node, group] of half) {
      const end = stack(plan, group, side, y);
      plan.frames.push({
        x: side * (WIDTH - width),
        y,
        width,
        height: end - y,
        title: title(node),
      });
      plan.height = Math.max(plan.height, end);
      y = end + FRAME.gap;
    }
  }
  return plan;
}

/** @param {Card} card */
function height({ parts }) {
  const rows = Math.ceil(parts.length / CELL.across);
  return rows ? CARD.title + rows * CELL.height + 3 : CARD.height;
}

/** @param {Card[]} cards */
function tall(cards) {
  return sum(cards.map((card) => height(card) + FRAME.gap));
}

/**
 * Cuts a list where its two parts are most alike in size.
 * @template T
 * @param {T[]} items
 * @param {(item: T) => number} size
 */
function halves(items, size) {
  const sizes = items.map(size);
  const misses = sizes.map((_, at) => Math.abs(2 * sum(sizes.slice(0, at + 1)) - sum(sizes)));
  const cut = misses.indexOf(Math.min(...misses)) + 1;
  return [items.slice(0, cut), items.slice(cut)];
}

/**
 * Seats cards below a frame's title, and says where the frame ends.
 * @param {Layout} plan @param {Card[]} cards @param {number} side @param {number} top
 */
function stack(plan, cards, side, top) {
  const x = side ? WIDTH - FRAME.outer - CARD.width : FRAME.outer;
  let y = top + FRAME.title;
  for (const card of cards) {
    plan.seats.set(card, { x, y, width: CARD.width, height: height(card), side });
    y += height(card) + FRAME.gap;
  }
  return y;
}
