// The request of the user who holds least goes next.

#include <hostler/ordering.h>
#include <hostler/text.h>

#define ORDERING(name) exports_hostler_plugin_ordering_##name

int main(void) {
    const double holds[] = {4, 1, 2};
    ORDERING(situation_t) situation = {0};
    for (uint32_t at = 0; at < 3; at++) {
        ORDERING(amount_t) gpus = {hostler_format("example.com/gpu"), holds[at]};
        ORDERING(account_t) account = {.user = hostler_format("user-%u", at)};
        ORDERING(waiter_t) waiter = {.account = at, .fits = true};
        HOSTLER_PUSH(account.holds, gpus);
        HOSTLER_PUSH(situation.accounts, account);
        HOSTLER_PUSH(situation.waiters, waiter);
    }

    ORDERING(turn_t) turn;
    hostler_string_t error;
    assert(ORDERING(next)(&situation, &turn, &error));
    assert(turn.waiter == 1);
    ORDERING(turn_free)(&turn);
}
