//! Amounts, durations, names and text, mutated. See `docs/contributors/fuzzing.md`.

use hostler_test_support::fuzz;

use crate::partitions::Layout;
use crate::{
    Amount, Attributes, Comparison, Device, DeviceId, Findings, Inventory, PciAddress, PciSlot,
    Value, WarningSignal, duration, percentage, printable, size, span,
};

#[test]
fn amount_is_never_more_than_was_typed_and_reads_back_as_it_is_shown() {
    let read = |text: &str| Amount::try_from(text.parse::<f64>().ok()?).ok();
    fuzz::run(&["2", "0.25", "0.001", "999999.999", "1e3"], |mutant| {
        let Some(amount) = read(&mutant.text()) else { return false };
        let lost = mutant.text().parse::<f64>().unwrap() - amount.devices();
        assert!((-1e-8..0.001).contains(&lost), "{amount}");
        assert_eq!(read(&amount.to_string()), Some(amount));
        true
    });
}

#[test]
fn percentage_is_a_ratio() {
    fuzz::run(&["60%", " 0.5 % ", "100%"], |mutant| {
        percentage(&mutant.text()).inspect(|ratio| assert!((0.0..=1.0).contains(ratio))).is_some()
    });
}

#[test]
fn device_id_needs_no_quoting_and_its_refusal_is_short() {
    fuzz::run(&["GPU-5e1f-77", "acme_0000:3b:00.0"], |mutant| {
        let id = mutant.text().parse::<DeviceId>();
        match &id {
            Ok(id) => assert!(!id.as_str().contains(|c| ",/ \"'$%\n".contains(c) || c > '~')),
            Err(error) => assert!(error.to_string().len() < 2000),
        }
        id.is_ok()
    });
}

#[test]
fn name_finds_only_a_device_whose_number_it_has_and_its_refusal_is_one_line() {
    let device = |(id, index, class): (&str, u32, &str)| Device {
        pci: Some(format!("0000:{index}b:00.0")),
        ..Device::new(id.parse().unwrap(), index, &format!("acme.com/{class}"), class)
    };
    let devices = [("GPU-3", 3, "gpu"), ("GPU-4", 4, "gpu"), ("nic-5", 5, "nic")].map(device);
    let findings = Findings { devices: devices.into(), ..Default::default() };
    let inventory = Inventory::join([("acme", &findings)]);
    let names = ["GPU-3", "4", "nic 5", "acme.com/gpu:3", "00000000:4B:00.0", "5b:00.0"];
    fuzz::run(&names, |mutant| {
        let name = mutant.text();
        let found = inventory.find(&name);
        match &found {
            Ok(device) => assert!(name.contains(&device.index.to_string()), "{}", device.id),
            Err(error) => assert_eq!(printable(&error.to_string()), error.to_string()),
        }
        found.is_ok()
    });
}

#[test]
fn printable_text_has_no_control_character_and_stays_as_it_is() {
    fuzz::run(&["train.py --lr 3e-4", "é\x1b[2J\n\u{202e}"], |mutant| {
        let text = mutant.text();
        let shown = printable(&text);
        assert!(!shown.contains(|c: char| c.is_control() || c == '\u{202e}'));
        assert_eq!(printable(&shown), shown);
        true
    });
}

#[test]
fn duration_reads_back_as_it_is_written() {
    fuzz::run(
        &["1h 30m", "2days", "1s 1000ms", "1.5s 500000000ns", "9y3months", "2-1:30:00"],
        |mutant| {
            let Ok(time) = duration::parse(&mutant.text()) else { return false };
            assert_eq!(duration::parse(&humantime::format_duration(time).to_string()), Ok(time));
            assert!(span(time).len() < 30);
            true
        },
    );
}

/// Asserts that a value is written as it is read, and that a refusal is one short line.
fn reads_back<T>(text: &str) -> Option<T>
where
    T: std::str::FromStr<Err: ToString> + ToString + PartialEq + std::fmt::Debug,
{
    match text.parse::<T>() {
        Ok(value) => {
            assert_eq!(value.to_string().parse::<T>().ok().as_ref(), Some(&value));
            Some(value)
        }
        Err(error) => {
            let message = error.to_string();
            assert!(message.len() < 2000 && printable(&message) == message, "{message:?}");
            None
        }
    }
}

#[test]
fn warning_signal_reads_back_and_can_be_handled() {
    fuzz::run(&["USR1@2m", "B:SIGterm@90", "12", "hup @ 0:01:30"], |mutant| {
        let Some(signal) = reads_back::<WarningSignal>(&mutant.text()) else { return false };
        assert!(!["SIG", "SIGKILL", "SIGSTOP"].contains(&&*signal.name()));
        true
    });
}

#[test]
fn layout_reads_back() {
    fuzz::run(&["whole", "3g.20gb, 2x1g.5gb", "7 × 1g.10gb+me", "2*cpx"], |mutant| {
        reads_back::<Layout>(&mutant.text()).is_some()
    });
}

#[test]
fn comparison_reads_back_and_is_tried_on_values_of_every_type() {
    let values = [Value::Flag(true), Value::Integer(80 << 30), Value::Real(8.6)];
    let values = values.into_iter().chain([Value::Text("550.54.15".into())]);
    let devices = Vec::from_iter(values.map(|value| Attributes::from([("a".into(), value)])));
    fuzz::run(&["a>=8.0", "a != 'true'", "a<40G", "A==550.54.15", "a= =b"], |mutant| {
        let Some(comparison) = reads_back::<Comparison>(&mutant.text()) else { return false };
        devices.iter().for_each(|attributes| _ = comparison.holds_for(attributes));
        true
    });
}

#[test]
fn size_is_at_least_its_number_of_bytes_and_suffices_for_itself() {
    fuzz::run(&["10G", "1.5 GiB", "500MB", "7b", "15e"], |mutant| {
        let text = mutant.text();
        let Ok(bytes) = size::parse(&text) else { return false };
        let whole = text.trim().split(|it: char| !it.is_ascii_digit()).next().unwrap();
        assert!(whole.parse::<u32>().ok().is_none_or(|whole| bytes >= whole.into()));
        assert!(size::suffices(bytes, bytes));
        true
    });
}

#[test]
fn pci_address_reads_back_and_its_slot_is_found_in_a_line() {
    fuzz::run(&["0000:3b:00.0", "00000000:3B:00.7", "c1:1f.1"], |mutant| {
        let text = mutant.text();
        assert!(PciSlot::all_in(&text).count() <= text.len());
        let Some(address) = PciAddress::parse(&text) else { return false };
        let shown = address.to_string();
        assert_eq!(PciAddress::parse(&shown), Some(address));
        assert_eq!(PciAddress::is_canonical(&shown), address.is_possible());
        assert!(!address.is_possible() || PciSlot::all_in(&format!("a {shown}: b")).count() == 1);
        true
    });
}
