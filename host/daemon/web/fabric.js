// Boils the links between devices down to what a picture of cards can show.

/**
 * @import { Topology } from "./api.js"
 * @import { Card } from "./scene.js"
 */

/**
 * @typedef {{ a: Card, b: Card, kind: string, count: number }} Wire
 * @typedef {{ label: string, kind: string, spokes: Map<Card, number> }} Hub
 * @typedef {{ wires: Wire[], hubs: Hub[], switches: Card[][] }} Fabric
 */

const BEHIND_A_SWITCH = ["same-board", "pcie-switch", "pcie-switches"];
const PCIE = [...BEHIND_A_SWITCH, "host-bridge", "numa-node", "system"];
/** Up to this many cards that are all joined alike can be drawn wire by wire. */
const MESH = 4;

/** @param {Card[]} cards @param {Topology} topology @returns {Fabric} */
export function fabric(cards, topology) {
  const all = between(cards, topology);
  const near = all.filter((wire) => BEHIND_A_SWITCH.includes(wire.kind));
  /** @type {Fabric} */
  const fabric = { wires: [], hubs: [], switches: islands([...near, ...sameRootPort(cards)]) };
  const vendors = all.filter((wire) => !PCIE.includes(wire.kind));
  for (const [kind, ofKind] of Map.groupBy(vendors, (wire) => wire.kind)) {
    for (const island of islands(ofKind)) {
      const wires = ofKind.filter((wire) => island.includes(wire.a));
      const complete = wires.length === (island.length * (island.length - 1)) / 2;
      const even = wires.every((wire) => wire.count === wires[0].count);
      const switched = kind.endsWith("switch");
      if (!switched && !(complete && even && island.length > MESH)) {
        fabric.wires.push(...wires);
        continue;
      }
      // A pair has as many links as its poorer end, so a card's own are the most of any pair.
      const spokes = new Map();
      for (const { a, b, count } of wires) {
        for (const card of [a, b]) spokes.set(card, Math.max(count, spokes.get(card) ?? 0));
      }
      fabric.hubs.push({ kind, label: switched ? kind : `${kind}, all to all`, spokes });
    }
  }
  return fabric;
}

/** The widest link of each kind for each pair of cards. @param {Card[]} cards @param {Topology} topology */
function between(cards, topology) {
  const owners = new Map(
    cards.flatMap((card, at) => [card.first, ...card.parts].map((device) => [device.id, at])),
  );
  /** @type {Map<string, Wire>} */
  const wires = new Map();
  for (const { kind, count, ...ends } of topology.links) {
    const [one, other] = [ends.a, ends.b].map((at) => owners.get(topology.devices[at]));
    if (one === undefined || other === undefined || one === other) continue;
    const [a, b] = [Math.min(one, other), Math.max(one, other)];
    const key = `${a} ${b} ${kind}`;
    if (count > (wires.get(key)?.count ?? 0)) {
      wires.set(key, { a: cards[a], b: cards[b], kind, count });
    }
  }
  return [...wires.values()];
}

/** No link joins two plugins' devices, but their paths show a NIC beside a GPU. @param {Card[]} cards */
function sameRootPort(cards) {
  const ports = Map.groupBy(cards, (card) => {
    // Host bridge, root port, a switch's two ports, and the card.
    const steps = String(card.first.attributes["pci-path"] ?? "").split("/");
    return steps.length >= 5 ? `${steps[0]}/${steps[1]}` : card;
  });
  return [...ports.values()].flatMap(([a, ...others]) => others.map((b) => ({ a, b })));
}

/** The sets of cards that pairs join. @param {{ a: Card, b: Card }[]} pairs */
function islands(pairs) {
  /** @type {Map<Card, Card[]>} */
  const homes = new Map();
  for (const { a, b } of pairs) {
    const [ours, theirs] = [a, b].map((card) => homes.get(card) ?? [card]);
    if (ours === theirs) continue;
    const joined = [...ours, ...theirs];
    for (const card of joined) homes.set(card, joined);
  }
  return [...new Set(homes.values())];
}
