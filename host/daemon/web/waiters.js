// Waiting requests, submitted jobs that have no lease yet, and the search among both.

import { h } from "./dom.js";
import { badge } from "./scene.js";
import { aside, table } from "./table.js";
import { clock, counted, figure, HIDDEN, holder, jobName } from "./words.js";

/**
 * @import { Backlog, Lease, Waiters } from "./api.js"
 * @import { Feed } from "./feed.js"
 * @import { Scene } from "./scene.js"
 */

const COLUMNS = ["Lease", "Job", "Position", "Wants", "Waited", "Starts", "Queue", "Why"];
/** The daemon refuses a longer search. */
const LONGEST_SEARCH = 200;
/** These stand in for the reasons that a port hides. @type {Record<string, string | undefined>} */
const OBSTACLES = {
  maintenance: "the node is in maintenance",
  stranded: "too few devices are in service",
  limit: "it would exceed a limit of its queue",
  leases: "other leases have the devices, or come first",
  occupant: "a process without a lease uses a device",
  check: "the devices are being checked",
  reset: "a device is being reset",
  partitioning: "a card has to be repartitioned for it",
  store: "the daemon cannot write its store",
  booking: "it would run into a booking or scheduled maintenance",
  preemption: "the jobs that it has preempted have yet to end",
};

/** @param {Scene} scene @param {Feed} feed */
export function waiters(scene, feed) {
  const { choice, answer, trouble } = feed.search;
  const { leases, backlog, wants, matches } = answer ?? listed(scene, choice);
  const rows = [
    ...leases.map((lease) => request(scene, lease, wants[lease.id])),
    ...backlog.map((jobs) => submission(scene, jobs, wants[jobs.id])),
  ];
  const total = scene.copy.overview.waiting + scene.copy.overview.backlog.submissions;
  const first = matches > rows.length ? `the first ${rows.length} of ` : "";
  const note = choice ? `${first}${figure(matches)} found` : first && first + figure(matches);
  const searched = listed(scene, "");
  const caveat =
    Boolean(choice && !answer && (feed.trouble || trouble)) &&
    total > searched.leases.length + searched.backlog.length &&
    "The daemon does not answer, so only the first waiters were searched.";
  const control =
    (total > 0 || choice) &&
    h("input.control", {
      type: "search",
      value: feed.typed,
      maxlength: LONGEST_SEARCH,
      placeholder: scene.hidesNames ? "Id or queue" : "Id, user, job or queue",
      "aria-label": "Search the waiters",
      autocapitalize: "none",
      spellcheck: "false",
    });
  const pending = !answer && !feed.trouble && !trouble;
  const empty = choice ? (pending ? "Searching…" : "No waiter matches.") : "Nobody waits.";
  return table("Waiting", COLUMNS, rows, { empty, note, caveat, control });
}

/**
 * The overview's waiters. They stand in for the answer to a search until the daemon gives it.
 * @param {Scene} scene @param {string} search @returns {Waiters}
 */
function listed({ status, copy }, search) {
  const { wants, waiting, backlog: totals } = copy.overview;
  const words = search.toLowerCase().split(/\s+/);
  /** @type {(it: Lease | Backlog, who: string) => boolean} */
  const fits = (it, who) => {
    const texts = [who, it.job_name, it.queue, wants[it.id]].filter((text) => text !== HIDDEN);
    const text = texts.join("\n").toLowerCase();
    return words.every((word) => word === String(it.id) || text.includes(word));
  };
  const leases = status.leases.filter((it) => it.state === "waiting" && fits(it, holder(it)));
  const backlog = status.backlog.filter((it) => fits(it, it.user));
  const matches = search ? leases.length + backlog.length : waiting + totals.submissions;
  return { leases, backlog, wants, matches };
}

/** @param {Scene} scene @param {Lease} lease @param {string} wants */
function request(scene, lease, wants) {
  const words = [lease.preempting.length > 0 && "preempting", lease.preemptible && "preemptible"];
  const order = lease.front
    ? "moved to the front"
    : lease.priority !== 0 && `priority ${lease.priority}`;
  const cells = [
    h(
      "div.holders",
      {},
      scene.tag(lease),
      words.map((word) => word && badge({ word, tone: "quiet" })),
    ),
    [jobName(lease), aside(lease.job !== null && lease.job !== lease.id && `job ${lease.job}`)],
    [lease.stranded ? badge({ word: "stranded", tone: "warn" }) : lease.position, aside(order)],
    wants,
    scene.since(lease.created),
    start(scene, lease),
    lease.queue,
    (lease.reason === HIDDEN && OBSTACLES[lease.obstacle ?? ""]) || lease.reason,
  ];
  return { key: lease.id, cells };
}

/** @param {Scene} scene @param {Lease | Backlog} lease */
function start(scene, { estimated_start: time, no_estimate: why }) {
  if (!time) return ["not known", aside(why !== HIDDEN && why)];
  if (Date.parse(time) <= scene.now) return "any moment";
  return [`in about ${scene.until(time)}`, aside(clock(time, "short"))];
}

/** @param {Scene} scene @param {Backlog} jobs @param {string} wants */
function submission(scene, jobs, wants) {
  const counts = [
    jobs.waiting > 0 && `${counted(jobs.waiting, "job")} waiting`,
    jobs.held > 0 && `${counted(jobs.held, "job")} held`,
  ];
  const cells = [
    [h("b", {}, `job ${jobs.id}`), " ", jobs.user, aside("no lease yet")],
    [jobName(jobs), counts.map(aside)],
    null,
    jobs.waiting + jobs.held > 1 ? `${wants} each` : wants,
    scene.since(jobs.created),
    jobs.waiting ? start(scene, jobs) : "once resumed",
    jobs.queue,
    jobs.reason,
  ];
  return { key: `job ${jobs.id}`, cells };
}
