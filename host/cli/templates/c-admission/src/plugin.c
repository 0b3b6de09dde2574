// Gives a guest one device, for at most two hours.
//
// A function frees its arguments. The bindings free its answer, which must come from malloc.

#include <string.h>

#include <hostler/admission.h>
#include <hostler/text.h>

#define ADMISSION(name) exports_hostler_plugin_admission_##name
#define DECISION(name) EXPORTS_HOSTLER_PLUGIN_ADMISSION_DECISION_##name

static bool is_in(const ADMISSION(request_t) *request, const char *group) {
    for (size_t at = 0; at < request->requester.groups.len; at++) {
        hostler_string_t own = request->requester.groups.ptr[at];
        if (own.len == strlen(group) && memcmp(own.ptr, group, own.len) == 0) return true;
    }
    return false;
}

bool ADMISSION(admit)(ADMISSION(request_t) *request, ADMISSION(decision_t) *decision,
                      hostler_string_t *error) {
    // `devices` are those that the request names. They may or may not be part of a count.
    uint64_t counted = 0;
    for (size_t at = 0; at < request->wants.len; at++) counted += request->wants.ptr[at].count;
    if (!is_in(request, "guests")) {
        decision->tag = DECISION(ACCEPT);
    } else if (counted > 1 || request->devices.len > 1) {
        decision->tag = DECISION(REFUSE);
        decision->val.refuse = hostler_format("a guest may ask for one device at a time");
    } else {
        decision->tag = DECISION(NARROW);
        decision->val.narrow = (ADMISSION(narrowing_t)){
            .reason = hostler_format("a guest's job may last two hours"),
            .time_limit_ms = {true, 2 * 3600 * 1000},
        };
    }
    ADMISSION(request_free)(request);
    return true;
}
