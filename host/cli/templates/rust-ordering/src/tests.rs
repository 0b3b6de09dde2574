use hostler_sdk::fake::{account, situation, waiter};

use super::*;

#[test]
fn the_oldest_request_of_the_user_who_holds_least_goes_next() {
    let accounts = [account("alice", 4), account("bob", 1)];
    let waiters = [waiter(0, 1, 9000), waiter(1, 2, 5000), waiter(1, 1, 1000)];
    assert_eq!(Policy::next(&situation(&accounts, &waiters)).unwrap().waiter, 1);
}
