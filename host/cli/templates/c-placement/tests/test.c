// The lowest NUMA node is filled first.

#include <hostler/placement.h>
#include <hostler/text.h>

#define PLACEMENT(name) exports_hostler_plugin_placement_##name

int main(void) {
    const uint32_t numa_nodes[] = {1, 0, 1, 0};
    PLACEMENT(topology_t) topology = {0};
    PLACEMENT(demand_t) demand = {.count = 2, .share = 1000};
    for (uint32_t at = 0; at < 4; at++) {
        hostler_plugin_types_device_t device = {.index = at, .numa_node = {true, numa_nodes[at]}};
        PLACEMENT(candidate_t) candidate = {.device = at, .free = 1000};
        HOSTLER_PUSH(topology.devices, device);
        HOSTLER_PUSH(demand.candidates, candidate);
    }
    PLACEMENT(set_topology)(&topology);

    PLACEMENT(request_t) request = {0};
    HOSTLER_PUSH(request.demands, demand);
    PLACEMENT(choice_t) choice;
    hostler_string_t error;
    assert(PLACEMENT(place)(&request, &choice, &error));
    assert(choice.devices.len == 2 && choice.devices.ptr[0] == 1 && choice.devices.ptr[1] == 3);
    PLACEMENT(choice_free)(&choice);
}
