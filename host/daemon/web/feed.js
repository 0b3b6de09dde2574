// Keeps a copy of what the daemon says, while somebody is looking.

import { explain, get, Lookup } from "./request.js";

/** @import { Event, Overview, Topology, Usage, UtilisationHistory, Waiters } from "./api.js" */

/**
 * @typedef {{ step: number, times: number[], values: Map<string, (number | null)[]> }} Past
 * @typedef {object} Copy
 * @property {Overview} overview
 * @property {Topology} topology
 * @property {Past} past
 * @property {Event[]} events The latest, of any kind.
 * @property {number} lastEvent
 * @property {number} taken By this browser's clock, as is `linksTaken`.
 * @property {number} linksTaken
 */

const EVERY = 2000;
/** Links change only when the plugins look for devices, and there may be thousands. */
const LINKS_EVERY = 30_000;
const SAMPLES = 720;
export const EVENTS = 50;
const DEVICE_EVENTS = 10;

export class Feed {
  /** @type {Copy | undefined} */
  copy;
  /** Why the last attempt failed. @type {string | undefined} */
  trouble;
  paused = false;
  /** What is in the search field. */
  typed = "";
  /** @type {Lookup<Waiters>} */
  search = new Lookup((words) => get(`v1/waiters?search=${encodeURIComponent(words)}`));
  /** @type {Lookup<Event[]>} */
  eventsOfKind = new Lookup((kind) => get(`v1/events?limit=${EVENTS}&kind=${kind}`));
  /** @type {Lookup<Event[]>} */
  eventsOfDevice = new Lookup(async (id) => {
    const route = `v1/events?limit=${DEVICE_EVENTS}&device=${encodeURIComponent(id)}`;
    // Otherwise the events of a few short leases would hide a fault.
    return [...(await get(route)), ...(await get(`${route}&kind=health`))];
  });
  /** @type {Lookup<Usage>} */
  week = new Lookup(get);
  #timer = 0;
  #busy = false;

  /** @param {() => void} changed */
  constructor(changed) {
    this.changed = changed;
    this.week.choice = "v1/usage/week";
    document.addEventListener("visibilitychange", () => this.resume());
  }

  /** Asks now and from then on, unless it is paused or nobody can see the page. */
  resume() {
    clearTimeout(this.#timer);
    if (!this.paused && !document.hidden) this.#refresh();
  }

  /** Fetches what the reader has chosen. It leaves the copy alone, so a paused page stays paused. */
  async lookUp() {
    if (!this.copy || this.trouble) return;
    const { overview, lastEvent } = this.copy;
    if (await this.search.update(overview.time)) this.changed();
    // A filter may read the whole history, so it runs only when there is something new.
    if (await this.eventsOfDevice.update(lastEvent)) this.changed();
    if (await this.eventsOfKind.update(lastEvent)) this.changed();
  }

  async #refresh() {
    if (this.#busy) return;
    this.#busy = true;
    try {
      // After a loss it may be another daemon, which remembers other things.
      this.copy = await take(this.trouble ? undefined : this.copy);
      if (this.trouble) {
        for (const it of [this.search, this.eventsOfKind, this.eventsOfDevice]) it.forget();
      }
      this.trouble = undefined;
      // The week's report may be slow, and nothing waits for it. It is as fresh as the links.
      this.week.update(this.copy.linksTaken).then((asked) => asked && this.changed());
    } catch (error) {
      this.trouble = explain(error);
    }
    this.#busy = false;
    this.#timer = setTimeout(() => this.resume(), EVERY);
    this.changed();
    this.lookUp();
  }
}

/**
 * One request at a time, so that a viewer needs few connections.
 * @param {Copy | undefined} old
 * @returns {Promise<Copy>}
 */
async function take(old) {
  const taken = Date.now();
  /** @type {Overview} */
  const overview = await get("v1/overview");

  const ids = overview.status.devices.map((device) => device.id).join();
  const linked = old?.topology.devices.join() === ids && taken - old.linksTaken < LINKS_EVERY;
  const topology = linked ? old.topology : await get("v1/topology");

  const missed = old ? Math.ceil(Math.abs(taken - old.taken) / old.past.step) + 2 : SAMPLES;
  const past = extend(old?.past, await get(`v1/utilisation?last=${missed}`));

  const newest = old && ((await get("v1/events?limit=1"))[0]?.id ?? 0);
  /** @type {Event[]} */
  const events =
    old && old.lastEvent === newest ? old.events : await get(`v1/events?limit=${EVENTS}`);
  const lastEvent = Math.max(0, ...events.map((event) => event.id));

  const linksTaken = linked ? old.linksTaken : taken;
  return { overview, topology, past, events, lastEvent, taken, linksTaken };
}

/** @param {Past | undefined} past @param {UtilisationHistory} latest @returns {Past} */
function extend(past, latest) {
  const earlier = past?.times.filter((time) => time < latest.times_ms[0]) ?? [];
  const values = new Map();
  for (const [id, tail] of Object.entries(latest.devices)) {
    const head = earlier.map((_, at) => past?.values.get(id)?.[at] ?? null);
    values.set(id, [...head, ...tail].slice(-SAMPLES));
  }
  return { step: latest.step_ms, times: [...earlier, ...latest.times_ms].slice(-SAMPLES), values };
}
