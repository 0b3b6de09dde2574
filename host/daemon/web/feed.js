// Keeps a copy of what the daemon says, while somebody is looking.

/** @import { Event, Overview, Topology, UtilisationHistory } from "./api.js" */

/**
 * @typedef {{ step: number, times: number[], values: Map<string, (number | null)[]> }} Past
 * @typedef {object} Copy
 * @property {Overview} overview
 * @property {Topology} topology
 * @property {Past} past
 * @property {Event[]} events
 * @property {string} eventKind What `events` are filtered by.
 * @property {number} lastEvent The latest id of any kind.
 * @property {number} taken By this browser's clock, as is `linksTaken`.
 * @property {number} linksTaken
 */

const EVERY = 2000;
const PATIENCE = 8000;
/** Links change only when the plugins look for devices, and there may be thousands. */
const LINKS_EVERY = 30_000;
const SAMPLES = 720;
const EVENTS = 50;

export class Feed {
  /** @type {Copy | undefined} */
  copy;
  /** Why the last attempt failed. @type {string | undefined} */
  trouble;
  paused = false;
  eventKind = "";
  #timer = 0;
  #busy = false;

  /** @param {() => void} changed */
  constructor(changed) {
    this.changed = changed;
    document.addEventListener("visibilitychange", () => this.resume());
  }

  /** Asks now and from then on, unless it is paused or nobody can see the page. */
  resume() {
    clearTimeout(this.#timer);
    if (!this.paused && !document.hidden) this.refresh();
  }

  /** Asks now, paused or not. */
  async refresh() {
    if (this.#busy) return;
    clearTimeout(this.#timer);
    this.#busy = true;
    try {
      // After a loss it may be another daemon, which remembers other things.
      this.copy = await take(this.trouble ? undefined : this.copy, this.eventKind);
      this.trouble = undefined;
    } catch (error) {
      this.trouble = explain(error);
    }
    this.#busy = false;
    this.#timer = setTimeout(() => this.resume(), EVERY);
    this.changed();
  }
}

/** @param {unknown} error */
function explain(error) {
  if (error instanceof Error && error.name === "TimeoutError") {
    return `it has not answered within ${PATIENCE / 1000} seconds`;
  }
  return error instanceof Refusal ? error.message : "it cannot be reached";
}

class Refusal extends Error {}

/** Routes are relative, so that a proxy may serve the page under any path. @param {string} route */
async function get(route) {
  const answer = await fetch(route, { cache: "no-store", signal: AbortSignal.timeout(PATIENCE) });
  if (answer.ok) return answer.json();
  const body = await answer.json().catch(() => ({}));
  throw new Refusal(body.error ?? `the answer was HTTP ${answer.status}`);
}

/**
 * One request at a time, so that a viewer needs one connection.
 * @param {Copy | undefined} old
 * @param {string} eventKind
 * @returns {Promise<Copy>}
 */
async function take(old, eventKind) {
  const taken = Date.now();
  /** @type {Overview} */
  const overview = await get("v1/overview");

  const ids = overview.status.devices.map((device) => device.id).join();
  const linked = old?.topology.devices.join() === ids && taken - old.linksTaken < LINKS_EVERY;
  const topology = linked ? old.topology : await get("v1/topology");

  const missed = old ? Math.ceil(Math.abs(taken - old.taken) / old.past.step) + 2 : SAMPLES;
  const past = extend(old?.past, await get(`v1/utilisation?last=${missed}`));

  // A filter may read the whole history, so it runs only when there is something new.
  const lastEvent = (await get("v1/events?limit=1"))[0]?.id ?? 0;
  const known = old && old.lastEvent === lastEvent && old.eventKind === eventKind;
  const filter = eventKind && `&kind=${eventKind}`;
  const events = known ? old.events : await get(`v1/events?limit=${EVENTS}${filter}`);

  const linksTaken = linked ? old.linksTaken : taken;
  return { overview, topology, past, events, eventKind, lastEvent, taken, linksTaken };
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
