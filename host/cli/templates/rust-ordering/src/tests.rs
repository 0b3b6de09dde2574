use hostler_sdk::fake::{account, situation, waiter};

use super::*;

#[test]
fn the_user_who_holds_least_goes_first_with_their_oldest_request() {
    let accounts = [account("alice", 4), account("bob", 1)];
    let waiters = [waiter(0, 1, 9000), waiter(1, 2, 5000), waiter(1, 1, 1000)];
    let turns = Policy::order(&situation(&accounts, &waiters)).unwrap();
    assert_eq!(Vec::from_iter(turns.iter().map(|turn| turn.waiter)), [1, 2, 0]);
}
