// Fills one NUMA node before it starts on the next.
//
// A function frees its arguments. The bindings free its answer, which must come from malloc.

#include <hostler/placement.h>
#include <hostler/text.h>

#define PLACEMENT(name) exports_hostler_plugin_placement_##name

static PLACEMENT(topology_t) node;

void PLACEMENT(set_topology)(PLACEMENT(topology_t) *topology) {
    PLACEMENT(topology_free)(&node);
    node = *topology;
}

// Lower is better: required devices, then healthy ones by NUMA node, then those of last resort.
static uint64_t rank(const PLACEMENT(demand_t) *demand, PLACEMENT(candidate_t) candidate) {
    for (size_t at = 0; at < demand->required.len; at++)
        if (demand->required.ptr[at] == candidate.device) return 0;
    hostler_option_u32_t numa = node.devices.ptr[candidate.device].numa_node;
    return 1 + ((uint64_t)candidate.last_resort << 32) + (numa.is_some ? numa.val : 0);
}

bool PLACEMENT(place)(PLACEMENT(request_t) *request, PLACEMENT(choice_t) *choice,
                      hostler_string_t *error) {
    *choice = (PLACEMENT(choice_t)){
        .reason = hostler_format("they are on the lowest NUMA nodes with room")};
    for (size_t number = 0; number < request->demands.len; number++) {
        PLACEMENT(demand_t) *demand = &request->demands.ptr[number];
        PLACEMENT(candidate_t) *left = demand->candidates.ptr;
        for (size_t taken = 0; taken < demand->count; taken++) {
            size_t best = taken;
            for (size_t at = taken; at < demand->candidates.len; at++)
                if (rank(demand, left[at]) < rank(demand, left[best])) best = at;
            HOSTLER_PUSH(choice->devices, left[best].device);
            left[best] = left[taken];
        }
    }
    PLACEMENT(request_free)(request);
    return true;
}
