// Lets the user who holds the fewest devices go next.
//
// A function frees its arguments. The bindings free its answer, which must come from malloc.

#include <hostler/ordering.h>
#include <hostler/text.h>

#define ORDERING(name) exports_hostler_plugin_ordering_##name

static double held(const ORDERING(situation_t) *situation, uint32_t waiter) {
    ORDERING(account_t) account = situation->accounts.ptr[situation->waiters.ptr[waiter].account];
    double devices = 0;
    for (size_t at = 0; at < account.holds.len; at++) devices += account.holds.ptr[at].quantity;
    return devices;
}

bool ORDERING(next)(ORDERING(situation_t) *situation, ORDERING(turn_t) *turn,
                    hostler_string_t *error) {
    *turn = (ORDERING(turn_t)){0, hostler_format("its user holds the fewest devices")};
    // The oldest come first, and the first of equals wins.
    for (uint32_t waiter = 1; waiter < situation->waiters.len; waiter++)
        if (held(situation, waiter) < held(situation, turn->waiter)) turn->waiter = waiter;
    ORDERING(situation_free)(situation);
    return true;
}
