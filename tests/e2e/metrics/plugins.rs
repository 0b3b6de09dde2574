//! What `/metrics` says of plugins, and of their own readings.

use crate::rig::*;

fn unruly<'a>(rig: &'a mut Rig, settings: &str) -> &'a mut Rig {
    rig.add_unruly().configure(&format!("[plugins.unruly.settings]\n{settings}"))
}

#[test]
fn plugins_own_resource_and_readings_are_shown_with_their_types_and_nonsense_is_not() {
    on(ANY, |rig| {
        let readings =
            "utilisation = 1.5, power = -1, fan-speed = -0.5, jams-total = 3, odd-total = -3";
        let settings = "discover = 'crowd'\ncount = 1\ncheck = 'measure'";
        unruly(rig, &format!("{settings}\nreadings = {{ {readings} }}")).start();
        let scrape = rig.scrape_when("resource_available_devices resource=example.com/unruly", 1.0);
        scrape.lacks(&["device_power_watts device=unruly-0"]).has(&[
            ("resource_utilisation_ratio class=unruly", 1.0),
            ("device_reading_value plugin=unruly reading=fan-speed", -0.5),
            ("device_reading_total plugin=unruly reading=jams-total", 3.0),
        ]);
        let own = ["value", "total"].map(|it| format!("device_reading_{it} plugin=unruly"));
        assert_eq!(own.map(|series| scrape.all(&series).len()), [1, 1]);
    });
}

#[test]
fn readings_past_the_bounds_are_counted_and_cost_no_other_plugins() {
    on(ANY, |rig| {
        unruly(rig, "discover = 'crowd'\ncount = 130\ncheck = 'measure'\nextra = 40").start();
        let scrape = rig.scrape_when("plugin_omitted_readings", f64::from(130 * 40 - 4096));
        assert_eq!(scrape.all("device_reading_value plugin=unruly").len(), 4096);
        let first = scrape.all("device_reading_value device=unruly-0");
        assert_eq!((first.len(), &*first[31].labels["reading"]), (32, "extra-031"));
        assert_eq!(scrape.all("device_reading_total reading=ecc-corrected-total").len(), 8);
    });
}

#[test]
fn reading_that_no_check_renews_goes_absent() {
    on(ANY, |rig| {
        rig.configure("health.interval = '200ms'");
        unruly(rig, "discover = 'crowd'\ncount = 16\nreadings.power = 5\ncheck = 'measure'");
        rig.start().scrape_when("device_power_watts resource=example.com/unruly", 80.0);
        // At ten seconds for each device, the last is not reached while the test waits.
        rig.reconfigure("'measure'", "'sleep'");
        rig.save_config();
        let last = "device_power_watts device=unruly-15";
        let scrape =
            until("it is stale", || Some(rig.scrape()).filter(|it| it.sum(last).is_none()));
        scrape.has(&[("devices resource=example.com/unruly", 16.0)]);
        assert_eq!(scrape.all("device_power_watts resource=nvidia.com/gpu").len(), 8);
        assert!(rig.status().devices.last().unwrap().readings.is_empty());
    });
}

#[test]
fn failures_and_fallbacks_are_counted_and_a_scrape_calls_no_policy() {
    on(ANY, |rig| {
        rig.configure("scheduling = { placement = 'unruly', ordering = 'absent' }");
        let start = unruly(rig, "place = 'panic'").start().scrape();
        start.has(&[("policy_fallbacks_total", 0.0)]);
        // It was tried when it was loaded.
        let one_more = |series| (series, start.sum(series).unwrap_or(0.0) + 1.0);
        let _jobs = [rig.run("--gpus 8"), rig.submit("--gpus 1"), rig.submit("--gpus 2")];
        let scrape = rig.scrape();
        scrape.has(&[
            one_more("plugin_calls_total plugin=unruly function=place"),
            one_more("plugin_failures_total plugin=unruly function=place"),
            ("plugin_failing plugin=unruly", 1.0),
            ("plugin_failing plugin=nvidia", 0.0),
            ("policy_fallbacks_total kind=placement policy=unruly", 1.0),
        ]);
        let orderings = "policy_fallbacks_total kind=ordering policy=absent";
        let before = scrape.sum(orderings).unwrap();
        // The daemon itself reconsiders the queue now and then, but not twenty times.
        let after = (0..20).map(|_| rig.scrape().sum(orderings).unwrap()).fold(0.0, f64::max);
        assert!(before > 0.0 && after < before + 20.0, "{before} and {after}");

        rig.add_plugin("broken.wasm", b"not a component");
        rig.add_plugin("other.wasm", &unruly_as("second", "1.0.0", ""));
        rig.scrape_when("plugin_refused file=broken.wasm", 1.0);
        rig.scrape_when("plugin_info plugin=second", 1.0)
            .has(&[("policy_fallbacks_total kind=placement", 1.0)]);
    });
}
