//! Uses the import `mig` as its settings say, wherever it is called. Each call fails with the
//! host's answer, so that a test can read that.

use hostler_sdk::discovery::{Discovery, Findings, Job, Needs};
use hostler_sdk::partitioning::{Card, Partitioning};
use hostler_sdk::{Attributes, Device, Result, mig, settings};

hostler_sdk::manifest!(
    r#"
name = "splitter"
version = "0.1.0"

[capabilities]
mig = true
"#
);
hostler_sdk::export_discovery!(Splitter);
hostler_sdk::export_partitioning!(Splitter);

pub struct Splitter;

fn act<T>() -> Result<T> {
    let settings = settings::all();
    let gpu = settings.text("gpu").unwrap_or("GPU-0");
    let answer = match settings.text("act").unwrap_or_default() {
        "read" => mig::read(gpu),
        "read-forever" => loop {
            _ = mig::read(gpu);
        },
        "flood" => loop {
            if let Err(error) = mig::set_mode(gpu, true) {
                break Err(error);
            }
        },
        "long-name" => mig::set_mode(&"\x1b[2J".repeat(100_000), true),
        "trap" => panic!("after {:?}", mig::set_mode(gpu, true).is_ok()),
        "create" => mig::create_gpu_instance(gpu, u32::MAX, u32::MAX),
        "fill" => mig::create_compute_instance(gpu, 1),
        "empty" => mig::destroy_compute_instance(gpu, 1, 0),
        "destroy" => mig::destroy_gpu_instance(gpu, 1),
        _ => mig::set_mode(gpu, true),
    };
    Err(format!("{:?}", answer.map(drop)))
}

impl Discovery for Splitter {
    fn discover() -> Result<Findings> {
        act()
    }

    fn environment(_: &Job) -> Result<Needs> {
        act()
    }

    fn clean_up(_: &Device) -> Result<()> {
        act()
    }
}

impl Partitioning for Splitter {
    fn describe(_: &Device) -> Result<Option<Card>> {
        act()
    }

    fn create(_: &Device, _: &str, _: u32) -> Result<()> {
        act()
    }

    fn remove(_: &Device, _: &str, _: u32) -> Result<()> {
        act()
    }
}
