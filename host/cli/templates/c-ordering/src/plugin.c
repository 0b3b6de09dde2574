// Lets the user who holds the fewest devices go next.
//
// A function frees its arguments. The bindings free its answer, which must come from malloc.

#include <hostler/ordering.h>
#include <hostler/text.h>

#define ORDERING(name) exports_hostler_plugin_ordering_##name

static double held(const ORDERING(situation_t) *situation, uint32_t waiter) {
    ORDERING(account_t) account = situation->accounts.ptr[situation->waiters.ptr[waiter].account];
    // It has one number for each of the pools.
    double devices = 0;
    for (size_t at = 0; at < account.holds.len; at++) devices += account.holds.ptr[at];
    return devices;
}

bool ORDERING(order)(ORDERING(situation_t) *situation, ORDERING(list_turn_t) *turns,
                     hostler_string_t *error) {
    *turns = (ORDERING(list_turn_t)){0};
    // The oldest come first, and each passes only those whose users hold more.
    for (uint32_t waiter = 0; waiter < situation->waiters.len; waiter++) {
        ORDERING(turn_t) turn = {waiter, hostler_format("its user holds the fewest devices")};
        HOSTLER_PUSH(*turns, turn);
        size_t at = waiter;
        for (; at > 0 && held(situation, turns->ptr[at - 1].waiter) > held(situation, waiter); at--)
            turns->ptr[at] = turns->ptr[at - 1];
        turns->ptr[at] = turn;
    }
    ORDERING(situation_free)(situation);
    return true;
}
