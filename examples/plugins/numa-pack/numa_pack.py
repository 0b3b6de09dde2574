"""A placement policy in Python: keeps a job on the fullest NUMA node with room."""

from collections import Counter

from wit_world import exports
from wit_world.exports.placement import Candidate, Choice, Demand, Request
from wit_world.imports.types import Topology

# Each device's NUMA node. It cannot be kept in `self`, because componentize-py
# makes one object for each function.
numa: list[int] = []


class Placement(exports.Placement):
    """componentize-py finds this class by the interface's name."""

    def set_topology(self, topology: Topology) -> None:
        # Devices whose NUMA node is unknown count as one more node.
        numa_nodes = (device.numa_node for device in topology.devices)
        numa[:] = [-1 if node is None else node for node in numa_nodes]

    def place(self, request: Request) -> Choice:
        devices = [device for demand in request.demands for device in self.meet(demand)]
        nodes = {numa[device] for device in devices}
        if len(nodes) > 1:
            return Choice(devices, f"the job has to span {len(nodes)} NUMA nodes")
        return Choice(devices, "they are on the fullest NUMA node with room")

    def meet(self, demand: Demand) -> list[int]:
        healthy = (c.device for c in demand.candidates if not c.last_resort)
        room = Counter(numa[device] for device in healthy)
        begun = {numa[device] for device in demand.required}

        def rank(candidate: Candidate) -> tuple[int, ...]:
            node = numa[candidate.device]
            return (
                candidate.device not in demand.required,
                candidate.last_resort,
                node not in begun,
                max(demand.count - room[node], 0),
                room[node],
                node,
            )

        return [c.device for c in sorted(demand.candidates, key=rank)[: demand.count]]
