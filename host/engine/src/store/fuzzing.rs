//! The JSON in a lease's row, mutated. See `docs/contributors/fuzzing.md`.

use std::time::{Duration, UNIX_EPOCH};

use hostler_core::{
    Device, Findings, Grant, Inventory, Lease, LeaseId, LeaseKind, Request, Reservation, Terms,
    User,
};
use hostler_test_support::fuzz;

use super::Store;

const COLUMNS: [&str; 3] = ["request", "devices", "terms"];

#[test]
fn damaged_row_is_refused_or_gives_a_lease_that_is_stored_as_it_is() {
    let devices = vec![Device::new("a".parse().unwrap(), 0, "acme.com/gpu", "gpu")];
    let inventory = Inventory::join([("acme", &Findings { devices, ..Findings::default() })]);
    let mut request = Request::default();
    request.resources.insert("gpu".into(), 1);
    let terms = Terms {
        name: Some("train".into()),
        time: Some(Duration::from_secs(60)),
        signal: "USR1@2m".parse().ok(),
        ..Terms::default()
    };
    let (user, time) = (User { uid: 7, name: "ann".into() }, UNIX_EPOCH + Duration::from_secs(9));
    let lease = Lease {
        kind: LeaseKind::Reservation(Reservation::default()),
        grant: Some(Grant::of_shares(&inventory, &[(0, 250)].into(), "it fits".into(), time)),
        ..Lease::new(LeaseId(1), user, request, terms, time)
    };
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path(), true).unwrap();
    store.save(&lease, None).unwrap();
    let read =
        |column| store.db.query_row(&format!("SELECT {column} FROM leases"), [], |it| it.get(0));
    let examples: [String; 3] = COLUMNS.map(|column| read(column).unwrap());

    fuzz::run(&examples, |mutant| {
        store.save(&lease, None).unwrap();
        let damage = format!("UPDATE leases SET {} = ?1", COLUMNS[mutant.of]);
        // An index may refuse what is not JSON.
        let damaged = store.db.execute(&damage, [&*mutant.text()]);
        let (Ok(_), Ok(found)) = (damaged, store.live_leases()) else { return false };
        store.save(&found[0], None).unwrap();
        assert_eq!(store.live_leases().unwrap(), found);
        true
    });
}
