// Only a guest is limited.

#include <hostler/admission.h>
#include <hostler/text.h>

#define ADMISSION(name) exports_hostler_plugin_admission_##name
#define DECISION(name) EXPORTS_HOSTLER_PLUGIN_ADMISSION_DECISION_##name

static uint8_t decide(const char *group, uint32_t gpus) {
    ADMISSION(request_t) request = {0};
    ADMISSION(want_t) want = {hostler_format("gpu"), gpus};
    HOSTLER_PUSH(request.wants, want);
    HOSTLER_PUSH(request.requester.groups, hostler_format("%s", group));

    ADMISSION(decision_t) decision;
    hostler_string_t error;
    assert(ADMISSION(admit)(&request, &decision, &error));
    ADMISSION(decision_free)(&decision);
    return decision.tag;
}

int main(void) {
    assert(decide("staff", 8) == DECISION(ACCEPT));
    assert(decide("guests", 2) == DECISION(REFUSE));
    assert(decide("guests", 1) == DECISION(NARROW));
}
