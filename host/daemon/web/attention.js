// What needs somebody's attention, and where to read more about it.

import { h } from "./dom.js";
import { deviceAddress } from "./place.js";
import { badge } from "./scene.js";
import { by, counted, holder, names } from "./words.js";

/**
 * @import { Device } from "./api.js"
 * @import { Scene, Tone } from "./scene.js"
 * @typedef {object} Leads Where a concern's links go.
 * @property {Device[]} [devices]
 * @property {string} [events] A kind of event.
 * @property {number} [waiter] A waiting lease.
 * @typedef {{ word: string, sign?: string, tone: Tone, subject: string, why: string } & Leads} Concern
 */

/** More concerns than this are folded away, so that the devices stay in sight. */
const UNFOLDED = 6;
/** How many of a concern's devices get a link. */
const LINKED = 8;

/** The worst first. @param {Scene} scene */
export function concerns(scene) {
  const { status } = scene;
  /** @type {Concern[]} */
  const all = [];
  /** @type {(word: string, tone: Tone, subject: string, why: string, leads?: Leads) => number} */
  const add = (word, tone, subject, why, leads) => all.push({ word, tone, subject, why, ...leads });
  const notes = new Set(status.notes);
  /** Removes a note that a concern stands for. @param {string} start */
  const take = (start) => status.notes.find((note) => note.startsWith(start) && notes.delete(note));

  if (status.maintenance) {
    const began = `began ${scene.since(status.maintenance.since)} ago ${by(status.maintenance)}`;
    add("maintenance", "warn", "Nothing is granted", began, { events: "operator" });
  }
  if (status.isolation === "advisory") {
    add("advisory", "warn", "Nothing keeps a job to its devices", status.isolation_reason);
  }
  // A card's fault is one concern, however many partitions it has.
  const marked = scene.leasable.flatMap((device) =>
    scene.marks(device).map((mark) => ({ device, mark })),
  );
  for (const device of status.devices) take(`${device.label} is occupied`);
  for (const alike of Map.groupBy(marked, ({ mark }) => mark.word + mark.why).values()) {
    const { mark } = alike[0];
    // These are told of by their leases.
    if (["idle", "overrun"].includes(mark.word)) continue;
    const devices = alike.map((it) => it.device);
    all.push({ ...mark, subject: names(devices), devices });
  }
  for (const lease of status.leases) {
    const subject = `lease ${lease.id} (${holder(lease)})`;
    const devices = scene.devicesOf(lease);
    // The daemon's own note has the figures.
    const said = (/** @type {string} */ start) =>
      take(`${subject} ${start}`)?.slice(subject.length + start.length + 2) ?? "";
    if (lease.idle) {
      const why = `holds ${names(devices)}, ${said("is idle:") || "and uses none"}`;
      all.push({ word: "idle", sign: "z", tone: "warn", subject, why, devices });
    } else if (Object.keys(lease.idle_devices).length) {
      const idle = devices.filter((device) => lease.idle_devices[device.id]);
      const why = `leaves ${said("leaves") || `${names(idle)} idle`}`;
      all.push({ word: "idle", sign: "z", tone: "warn", subject, why, devices: idle });
    }
    if (lease.usage.some((use) => use.overrun)) {
      const why = `uses ${said("uses") || "more memory than its share"}`;
      add("overrun", "warn", subject, why, { devices });
    }
    if (lease.state === "booked" && lease.booking) {
      const isLate = Date.parse(lease.booking.start) <= scene.now;
      const inTheWay = lease.booking.in_the_way.map((id) => `lease ${id}`).join(", ");
      const cause = said("may begin late, because") || (inTheWay && `of ${inTheWay}`);
      const why = `${isLate ? "is" : "may begin"} late${cause && `, because ${cause}`}`;
      if (isLate || cause) add("booking", isLate ? "warn" : "quiet", subject, why, { devices });
    }
    if (lease.blockers.length) add("releasing", "warn", subject, lease.reason, { devices });
  }
  const stranded = status.leases.filter((lease) => lease.stranded && !status.maintenance);
  for (const [why, [first, ...more]] of Map.groupBy(stranded, (lease) => lease.reason)) {
    const others = more.length ? ` and ${more.length} more` : "";
    add("stranded", "warn", `lease ${first.id} (${first.user})${others}`, why, {
      waiter: first.id,
    });
  }
  for (const { cgroup, error } of status.fence.cgroups) {
    if (error) add("no fence", "warn", cgroup, error);
  }
  for (const { user, enforced, devices, count, last } of status.fence.denials) {
    const denied = devices.flatMap((id) => scene.devices.get(id) ?? []);
    const which = names(denied) || "a device";
    const what = `${enforced ? "was" : "would have been"} denied ${which} ${counted(count, "time")}`;
    add("fence", "quiet", user, `${what}, last ${scene.since(last)} ago`, { devices: denied });
  }
  const failing = scene.copy.overview.plugins.filter((plugin) => plugin.error);
  for (const { state, name, error } of failing) {
    const word = state === "active" ? "error" : state;
    add(word, "bad", `plugin ${name}`, error ?? "", { events: "plugin" });
    take(`${name}: ${error}`);
  }
  const mistake = status.configuration.error?.message;
  for (const note of notes) {
    if (mistake && note.endsWith(mistake)) add("refused", "warn", "", note, { events: "config" });
    else add("note", "quiet", "", note);
  }
  const rank = (/** @type {Concern} */ it) => ["bad", "warn", "quiet"].indexOf(it.tone);
  return all.sort((a, b) => rank(a) - rank(b));
}

/** @param {Concern} concern */
function links({ devices = [], events, waiter }) {
  /** @type {(device: Device) => string} */
  const text = ({ label }) => (devices.length > 1 ? label : "Details and events");
  return h(
    "span.leads",
    {},
    devices
      .slice(0, LINKED)
      .map((it) =>
        h("a", { key: it.id, href: deviceAddress(it.id), "data-device": it.id }, text(it)),
      ),
    events && h("a", { href: "#events", "data-events": events }, "Show events"),
    waiter && h("a", { href: "#waiting", "data-waiter": waiter }, "Show the request"),
  );
}

/** @param {Concern[]} all */
export function attention(all) {
  const list = (/** @type {Concern[]} */ some) =>
    h(
      "ul",
      {},
      some.map((it) =>
        h(
          "li",
          { key: `${it.word} ${it.subject}` },
          h("span", { key: "mark" }, badge(it)),
          h(
            "span",
            {},
            it.subject && h("b", {}, it.subject, it.why && ": "),
            it.why,
            " ",
            links(it),
          ),
        ),
      ),
    );
  const rest = all.slice(UNFOLDED);
  return h(
    "section.panel",
    { key: "attention", id: "attention", "aria-label": "What needs attention" },
    all.length ? list(all.slice(0, UNFOLDED)) : h("p.fine", {}, "✓ Nothing needs attention."),
    rest.length > 0 && h("details", {}, h("summary", {}, `${rest.length} more`), list(rest)),
  );
}
