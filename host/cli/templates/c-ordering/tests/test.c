// The less a user holds, the sooner their request goes.

#include <hostler/ordering.h>
#include <hostler/text.h>

#define ORDERING(name) exports_hostler_plugin_ordering_##name

int main(void) {
    const double holds[] = {4, 1, 2};
    ORDERING(situation_t) situation = {0};
    ORDERING(pool_t) gpus = {hostler_format("example.com/gpu"), 8};
    HOSTLER_PUSH(situation.pools, gpus);
    for (uint32_t at = 0; at < 3; at++) {
        ORDERING(account_t) account = {.user = hostler_format("user-%u", at)};
        ORDERING(waiter_t) waiter = {.account = at, .fits = true};
        HOSTLER_PUSH(account.holds, holds[at]);
        HOSTLER_PUSH(situation.accounts, account);
        HOSTLER_PUSH(situation.waiters, waiter);
    }

    ORDERING(list_turn_t) turns;
    hostler_string_t error;
    assert(ORDERING(order)(&situation, &turns, &error));
    assert(turns.len == 3 && turns.ptr[0].waiter == 1 && turns.ptr[1].waiter == 2);
    ORDERING(list_turn_free)(&turns);
}
