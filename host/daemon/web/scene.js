// What every view needs to know of the node: cards, holders, colours and marks.

import { h } from "./dom.js";
import { by, duration, HIDDEN, holder, jobName, podOrUser } from "./words.js";

/**
 * @import { Booked, Device, Lease } from "./api.js"
 * @import { Copy } from "./feed.js"
 */

/**
 * @typedef {"bad" | "warn" | "quiet"} Tone
 * @typedef {{ word: string, sign: string, tone: Tone, why: string }} Mark
 * @typedef {object} Card A whole device, or the partitions of one.
 * @property {string} id
 * @property {string} label
 * @property {Device} first The card itself if it is listed, else its first partition.
 * @property {Device[]} parts Empty unless it is partitioned.
 */

const COLOURS = 8;
/** A lease keeps its colour for as long as it lasts. @type {Map<number, number>} */
const colours = new Map();

export class Scene {
  /** @param {Copy} copy @param {number | undefined} chosen The lease that is singled out. */
  constructor(copy, chosen) {
    this.copy = copy;
    this.status = copy.overview.status;
    // A check that was under way when maintenance began leaves readings that nothing renews.
    if (this.status.maintenance) for (const device of this.status.devices) device.readings = {};
    /** By the daemon's clock, so that the reader's may be wrong. */
    this.now = Date.parse(copy.overview.time);
    this.devices = new Map(this.status.devices.map((device) => [device.id, device]));
    this.leases = new Map(this.status.leases.map((lease) => [lease.id, lease]));
    this.chosen = chosen === undefined ? undefined : this.leases.get(chosen);
    this.cards = cards(this.status.devices);
    /** All but the cards whose partitions are leased in their place. */
    this.leasable = this.cards.flatMap((card) => (card.parts.length ? card.parts : [card.first]));
    this.holding = this.status.leases.filter((lease) => lease.devices.length > 0);
    /** Those that have yet to begin, the soonest first. */
    this.bookings = /** @type {Booked[]} */ (
      this.status.leases.filter((lease) => lease.state === "booked")
    );
    /** The port hides the configuration's path whenever it hides names. */
    this.hidesNames = this.status.config === HIDDEN;
    const preempting = this.status.leases.filter((lease) => lease.promised.length > 0);
    paint([...this.holding, ...preempting, ...this.bookings]);
  }

  /** @param {string} time */
  since(time) {
    return duration(this.now - Date.parse(time));
  }

  /** @param {string} time */
  until(time) {
    return duration(Date.parse(time) - this.now);
  }

  /** @param {Device} device */
  holders(device) {
    return device.leases.flatMap((id) => this.leases.get(id) ?? []);
  }

  /** @param {Device} device */
  bookingsOf(device) {
    return this.bookings.filter((lease) => lease.booking.devices.includes(device.id));
  }

  /** When a booking or the maintenance next needs a device, if ever. @param {Device} device */
  neededFrom(device) {
    const all = [this.bookingsOf(device)[0]?.booking, this.status.scheduled_maintenance];
    const starts = all.flatMap((it) => (it ? Date.parse(it.start) : []));
    return starts.length ? Math.min(...starts) : undefined;
  }

  /** Those that it has, or else those that it will get. @param {Lease} lease */
  devicesOf(lease) {
    const coming = lease.booking?.devices ?? lease.promised;
    return (lease.granted ? lease.devices : coming).flatMap((id) => this.devices.get(id) ?? []);
  }

  /** The class that gives an element a lease's colour. @param {Lease | undefined} lease */
  colour(lease) {
    return lease && colours.has(lease.id) ? `colour-${colours.get(lease.id)}` : "";
  }

  /** The classes for anything that stands for a device. @param {Device} device */
  look(device) {
    const [holder] = this.holders(device);
    const dimmed = this.chosen && !this.devicesOf(this.chosen).includes(device);
    const tone = this.marks(device)[0]?.tone;
    return [this.colour(holder), holder && "held", tone, dimmed && "dimmed"]
      .filter(Boolean)
      .join(" ");
  }

  /** What is not as usual with a device, the worst first. @param {Device} device */
  marks(device) {
    /** @type {Mark[]} */
    const marks = [];
    /** @type {(word: string, sign: string, tone: Tone, why: string | null) => number} */
    const add = (word, sign, tone, why) => marks.push({ word, sign, tone, why: why ?? "" });
    const { health, reason, occupants, withheld } = device;
    if (health === "unhealthy") add(health, "✕", "bad", reason);
    if (device.reset) add("resetting", "↻", "warn", null);
    if (occupants.length) {
      const who = occupants.map(
        ({ pid, program, user }) =>
          `${pid} (${program === null ? "not visible to the daemon" : `${program}, ${user}`})`,
      );
      add("occupied", "▲", "warn", `used without a lease by process ${who.join(", ")}`);
    }
    if (health === "degraded") add(health, "!", "warn", reason);
    if (health === "unknown") add(health, "?", "warn", reason);
    const holders = this.holders(device);
    const idle = holders.every((lease) => lease.idle || lease.idle_devices[device.id]);
    if (holders.length && idle) add("idle", "z", "warn", null);
    const overruns = holders.flatMap((lease) => lease.usage).filter((use) => use.overrun);
    if (overruns.some((use) => use.device === device.id)) add("overrun", "+", "warn", null);
    const drain = device.drain ?? this.devices.get(device.parent ?? "")?.drain;
    if (drain) add("drained", "⊘", "quiet", by(drain));
    else if (withheld && health !== "unhealthy" && !occupants.length) {
      if (this.leasable.includes(device)) add("withheld", "⊘", "quiet", withheld);
    }
    return marks;
  }

  /** Whether a device would report its utilisation if it were well. @param {string} id */
  expectsLoad(id) {
    const device = this.devices.get(id);
    const hasReported = [id, device?.parent].some((it) => it && this.copy.past.values.has(it));
    return !device || hasReported || (device.health !== "healthy" && device.class !== "nic");
  }

  /** The waiting lease for which a device is kept. @param {Device} device */
  keptFor(device) {
    return this.copy.overview.kept[device.id];
  }

  /** @param {Device} device */
  isFree(device) {
    const barred = device.withheld || device.occupants.length || this.status.maintenance;
    return !barred && device.leases.length === 0 && !this.keptFor(device);
  }

  /**
   * From when on a device's utilisation is its holder's own work. That of a shared device never is.
   * @param {Device} device
   */
  ownSince(device) {
    const [holder] = this.holders(device);
    const granted = holder && !holder.shares[device.id] && holder.granted;
    return granted ? Date.parse(granted) : Number.POSITIVE_INFINITY;
  }

  /** A lease's name, which singles it out when pressed. @param {Lease} lease */
  tag(lease, extra = "") {
    return h(
      "button.tag",
      {
        key: lease.id,
        class: this.colour(lease),
        "data-lease": lease.id,
        "aria-pressed": String(this.chosen === lease),
        title: [`Lease ${lease.id} of ${holder(lease)}`, jobName(lease)].filter(Boolean).join(": "),
      },
      h("b", {}, lease.id),
      h("span", {}, podOrUser(lease)),
      extra && h("small", {}, extra),
    );
  }
}

/** @param {Pick<Mark, "word" | "tone"> & { sign?: string }} mark */
export function badge({ word, sign, tone }) {
  const symbol = sign && h("i", { "aria-hidden": "true" }, sign);
  return h("span.badge", { key: word, class: tone }, symbol, word);
}

/** @param {Device[]} devices @returns {Card[]} */
function cards(devices) {
  const families = Map.groupBy(devices, (device) => device.parent ?? device.id);
  return [...families].map(([id, family]) => {
    const itself = family.find((device) => device.id === id);
    const first = itself ?? family[0];
    const label = itself?.label ?? `card ${first.pci?.replace(/^0000:/, "") ?? id}`;
    return { id, label, first, parts: family.filter((device) => device !== itself) };
  });
}

/** @param {Lease[]} leases */
function paint(leases) {
  const live = new Set(leases.map((lease) => lease.id));
  const uses = Array(COLOURS).fill(0);
  for (const [id, colour] of colours) {
    if (live.has(id)) uses[colour]++;
    else colours.delete(id);
  }
  for (const id of live) {
    if (colours.has(id)) continue;
    const colour = uses.indexOf(Math.min(...uses));
    colours.set(id, colour);
    uses[colour]++;
  }
}
