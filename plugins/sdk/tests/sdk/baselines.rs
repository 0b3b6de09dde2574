use hostler_sdk::health::{Baselines, Occasion, Remedy, Trigger, Verdict};

fn in_boot(boot: &str) -> Occasion {
    Occasion { trigger: Trigger::Timer, time: 0, boot: boot.into(), maintenances: 0 }
}

#[test]
fn a_counter_rises_from_what_was_last_read() {
    let mut kept = Baselines::recall(&[], &in_boot("a"));
    let counts = [Some(5), Some(8), None, Some(9), Some(2), Some(3)];
    assert_eq!(counts.map(|count| kept.rise("errors", count)), [0, 3, 0, 1, 0, 1]);
}

#[test]
fn baselines_outlast_a_check_but_not_a_boot_or_a_garbled_state() {
    let mut kept = Baselines::recall(&[], &in_boot("a"));
    assert_eq!(kept.state(), b"");
    kept.set("bad packets", 7);
    let recalled = |state: &[u8], boot| Baselines::recall(state, &in_boot(boot)).get("bad packets");
    assert_eq!(recalled(&kept.state(), "a"), Some(7));
    assert_eq!(recalled(&kept.state(), "b"), None);
    assert_eq!(recalled(b"a\n\xff", "a"), None);
}

#[test]
fn the_worst_verdict_is_the_first_of_the_gravest() {
    let faults = [
        Verdict::degraded("mild", Remedy::Repair),
        Verdict::unhealthy("passing", Remedy::Time),
        Verdict::unhealthy("cause", Remedy::Reset),
        Verdict::unhealthy("effect", Remedy::Reset),
    ];
    assert_eq!(Verdict::worst(faults).reason, "cause");
    assert_eq!(Verdict::worst([]), Verdict::healthy());
}
