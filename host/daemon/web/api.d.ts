// The parts of the API that the page reads. `host/api` defines them.

export interface Drain {
  user: string;
  note: string | null;
  since: string;
}

export interface MaintenanceWindow {
  user: string;
  note: string | null;
  start: string;
  end: string | null;
}

export interface Device {
  id: string;
  index: number;
  label: string;
  resource: string;
  class: string;
  model: string;
  pci: string | null;
  numa_node: number | null;
  parent: string | null;
  plugin: string;
  health: "healthy" | "degraded" | "unknown" | "unhealthy";
  reason: string | null;
  health_since: string | null;
  drain: Drain | null;
  reset: { stage: string } | null;
  withheld: string | null;
  occupants: { pid: number; user: string | null; program: string | null }[];
  readings: Record<string, number | undefined>;
  attributes: Record<string, string | number | boolean | undefined>;
  labels: Record<string, string>;
  owner: "kubernetes" | "yarn" | "slurm" | null;
  leases: number[];
  booked: number;
}

export interface Lease {
  id: number;
  state: "waiting" | "booked" | "preparing" | "active" | "releasing";
  user: string;
  isolation: string;
  devices: string[];
  shares: Record<string, number | undefined>;
  queue: string;
  priority: number;
  front: boolean;
  preemptible: boolean;
  preempting: number[];
  promised: string[];
  booking: Booking | null;
  time_ms: number | null;
  ends: string | null;
  outcome: string | null;
  obstacle: string | null;
  reason: string;
  within: number | null;
  pid: number | null;
  reservation: boolean;
  job_name: string | null;
  job: number | null;
  workload: Record<
    "front_end" | "namespace" | "pod" | "application" | "container",
    string | null
  > | null;
  created: string;
  granted: string | null;
  position: number | null;
  estimated_start: string | null;
  no_estimate: string | null;
  stranded: boolean;
  blockers: unknown[];
  usage: { device: string; utilisation?: number; memory?: number; overrun: boolean }[];
  idle: { warned: string; reclaim: string | null } | null;
  idle_devices: Record<string, { warned: string; reclaim: string | null } | undefined>;
  warnings: string[];
}

export interface Booking {
  start: string;
  end: string;
  devices: string[];
  shares: Record<string, number | undefined>;
  in_the_way: number[];
}

export type Booked = Lease & { booking: Booking };

export interface Backlog {
  id: number;
  job_name: string;
  user: string;
  queue: string;
  waiting: number;
  held: number;
  reason: string;
  estimated_start: string | null;
  no_estimate: string | null;
  created: string;
}

export interface Waiters {
  leases: Lease[];
  backlog: Backlog[];
  wants: Record<string, string>;
  matches: number;
}

export interface Usage {
  complete_since: string | null;
  rows: {
    name: string;
    resource: string;
    leases: number;
    held_hours: number;
    measured_hours: number;
    used_hours: number | null;
  }[];
}

export interface QueueResource {
  held: number;
  capacity: number;
  guaranteed: number | null;
  maximum: number | null;
  per_user: number | null;
}

export interface Queue {
  name: string;
  placement: string;
  ordering: string;
  priority: number;
  preemptible: boolean;
  max_time_ms: number | null;
  resources: Record<string, QueueResource>;
  accounts: { user: string; running: number; waiting: number }[];
}

export interface Plugin {
  name: string;
  file: string | null;
  version: string | null;
  exports: string[];
  state: "loading" | "active" | "failing" | "quarantined" | "refused";
  error: string | null;
  calls: { count: number; failures: number }[];
}

export interface Fence {
  mode: "off" | "leased" | "audit" | "enforce";
  cgroups: { cgroup: string; error: string | null }[];
  denials: { user: string; enforced: boolean; devices: string[]; count: number; last: string }[];
}

export interface Overview {
  time: string;
  node: string;
  status: {
    version: string;
    config: string;
    simulation: string | null;
    isolation: string;
    isolation_reason: string;
    maintenance: Drain | null;
    scheduled_maintenance: MaintenanceWindow | null;
    fence: Fence;
    configuration: { error: { message: string } | null };
    notes: string[];
    devices: Device[];
    leases: Lease[];
    backlog: Backlog[];
    queues: Queue[];
    labels: Record<string, string>;
  };
  wants: Record<string, string>;
  waiting: number;
  waiting_since: string | null;
  granted: number;
  booked: number;
  backlog: { submissions: number; waiting: number; held: number };
  kept: Record<string, number | undefined>;
  advice: Record<string, string | undefined>;
  plugins: Plugin[];
}

export interface Topology {
  devices: string[];
  links: { a: number; b: number; kind: string; count: number; bandwidth: number | null }[];
  slow: { devices: number[]; percent: number; reason: string }[];
}

export interface UtilisationHistory {
  step_ms: number;
  times_ms: number[];
  devices: Record<string, (number | null)[]>;
}

export interface Event {
  id: number;
  time: string;
  kind: string;
  text: string;
  details: { type: string } | null;
  lease: number | null;
  devices: string[];
}
