//! An author's test still passes, and each public item that it and the plugin leave out still has
//! its name and its type.

use hostler_plugin_echo::Echo;
use hostler_sdk::discovery::{Discovery, Findings, Job, Needs, Variable};
use hostler_sdk::fake::{self, Checkup, Machine};
use hostler_sdk::files::{self, DeviceNumber};
use hostler_sdk::health::{Baselines, Condition, Reading, Remedy, Report, Trigger, Verdict};
use hostler_sdk::log::{self, Level};
use hostler_sdk::ordering::{Account, Ordering, Pool};
use hostler_sdk::pci::{self, Function};
use hostler_sdk::placement::{Candidate, Demand, Placement};
use hostler_sdk::sysfs::{self, Entry};
use hostler_sdk::{
    Attribute, Attributes, Device, DeviceNode, Fields, Result, Scope, Value, nvml, programs,
};

#[test]
fn vendors_test_on_the_fake_machine_still_passes() {
    let machine = Machine::new();
    machine.pci("0000:3b:00.0", 0x1da3, 0x1200);
    machine.entry("echo", "echo0", "0000:3b:00.0", Some("/dev/echo0"));
    machine.file("/sys/kernel/echo/model", "E1\n").setting("fan", "quiet");
    machine.program("say", &["hello", "alto"], "hello");
    let Findings { topology, notes, .. } = Echo::discover().unwrap();
    let card = &topology.devices[0];
    assert_eq!((&*card.id, &*card.model), ("example.com-echo-0000:3b:00.0", "E1"));
    assert_eq!((card.attributes.text("fan"), &*notes[1]), (Some("quiet"), "hello"));
    assert_eq!(machine.ran(), ["say hello alto"]);

    let job = Echo::prepare(&fake::job(&topology.devices)).unwrap_err();
    assert_eq!(job, "/dev/echo0, isolated true, in a container false, image none");
    Echo::clean_up(card).unwrap();
    assert_eq!(machine.log(), [(Level::Error, "nothing was left on npu 0".into())]);

    let mut checkup = Checkup::<Echo>::of(card);
    checkup.log("it is hot").unwrap();
    assert_eq!(checkup.tick().unwrap().reading("microseconds"), Some(5e6));
    assert_eq!(checkup.fault(), Some(&Verdict::degraded("it is hot", Remedy::Reset)));
}

#[test]
fn policys_test_still_passes() {
    let mut policy = Echo::new(fake::topology(fake::gpus(&[0, 0, 1]), [fake::link(0, 1, "a", 1)]));
    assert_eq!(policy.place(&fake::request(2, 0..3)).unwrap().reason, "gpu-2 gpu-1");
    let waiters = [fake::waiter(0, 2, 9), fake::waiter(0, 1, 5)];
    let turns = Echo::order(&fake::situation(&[fake::account("alice", 0)], &waiters)).unwrap();
    assert_eq!((turns[0].waiter, &*turns[0].reason), (1, "alice wants example.com/gpu for 0 ms"));
}

/// Compiles only if each function can be called with these types.
macro_rules! signatures {
    ($($function:expr => $type:ty;)*) => { $(const _: $type = $function;)* };
}

type Read<T> = std::result::Result<T, files::Error>;
type Ran<T> = std::result::Result<T, programs::Error>;
type Outcome = std::result::Result<programs::Output, programs::Cause>;
type Snapshot = std::result::Result<nvml::Snapshot, nvml::Error>;
type Numbered<T> = Read<Vec<(u32, T)>>;
type Text = &'static str;

signatures! {
    Device::new => fn(String, u32, &str, &str) -> Device;
    DeviceNode::new => fn(String, Scope) -> DeviceNode;
    Attribute::new => fn(&str, Value) -> Attribute;
    || [true.into(), 1.into(), 0.5.into(), "".into(), String::new().into()] => fn() -> [Value; 5];
    Attributes::value => for<'a> fn(&'a [Attribute], &str) -> Option<&'a Value>;
    Attributes::flag => fn(&[Attribute], &str) -> Option<bool>;
    Attributes::real => fn(&[Attribute], &str) -> Option<f64>;

    Findings::or_note => fn(Findings, Text) -> Findings;
    Needs::variables => fn(Vec<Variable>) -> Needs;
    Variable::list => fn(&str, Vec<u32>) -> Variable;
    Least::environment => fn(&Job) -> Result<Needs>;

    Verdict::healthy => fn() -> Verdict;
    Verdict::unhealthy => fn(Text, Remedy) -> Verdict;
    Verdict::worst => fn(Vec<Verdict>) -> Verdict;
    Report::new => fn(Option<Verdict>) -> Report;
    Reading::new => fn(&str, f64) -> Reading;
    Baselines::get => fn(&Baselines, &str) -> Option<u64>;
    Baselines::set => fn(&mut Baselines, &str, u64);
    Baselines::forget => fn(&mut Baselines, &str);

    Fields::new => fn(&str, char) -> Fields;
    Fields::text => for<'a> fn(&'a Fields, &str) -> Option<&'a str>;
    Fields::parse => fn(&Fields, &str) -> Option<u8>;
    |fields| fields.iter().collect() => fn(&Fields) -> Vec<(&str, &str)>;

    files::bytes => fn(&str) -> Read<Vec<u8>>;
    files::parse => fn(&str) -> Read<u8>;
    files::hex => fn(&str) -> Read<u64>;
    files::fields => fn(&str, char) -> Read<Fields>;
    files::list => fn(&str) -> Read<Vec<String>>;
    files::numbered => fn(&str, &str) -> Numbered<String>;
    files::resolve => fn(&str) -> Read<String>;
    files::stat => fn(&str) -> Read<DeviceNumber>;
    |error| (error.path, error.cause) => fn(files::Error) -> (String, files::Cause);

    sysfs::class => fn(&str) -> Read<Vec<Entry>>;
    Entry::at => fn(String) -> Entry;
    |entry| entry.path => fn(Entry) -> String;
    Entry::name => fn(&Entry) -> &str;
    Entry::file => fn(&Entry, &str) -> String;
    Entry::text => fn(&Entry, &str) -> Option<String>;
    Entry::line => fn(&Entry, &str) -> Option<String>;
    Entry::parse => fn(&Entry, &str) -> Option<u8>;
    Entry::hex => fn(&Entry, &str) -> Option<u64>;
    Entry::fields => fn(&Entry, &str, char) -> Fields;
    Entry::function => fn(&Entry) -> Option<Function>;
    Entry::node => fn(&Entry) -> Option<String>;

    pci::of_vendor => fn(u16) -> Read<Vec<Function>>;
    Function::at => fn(String) -> Function;
    |function| function.address => fn(Function) -> String;
    Function::nearest => fn(&str) -> Option<Function>;
    Function::file => fn(&Function, &str) -> String;
    Function::entry => fn(&Function) -> Entry;
    Function::vendor => fn(&Function) -> Option<u16>;
    Function::device_id => fn(&Function) -> Option<u16>;
    Function::driver => fn(&Function) -> Option<String>;
    Function::upstream => fn(&Function) -> Option<Function>;
    Function::entries => fn(&Function, &str) -> Vec<Entry>;
    Function::class => fn(&Function) -> Option<u16>;
    Function::numa_node => fn(&Function) -> Option<u32>;
    Function::cpus => fn(&Function) -> Option<String>;
    Function::path => fn(&Function) -> Option<String>;
    Function::locate => fn(&Function, &mut Device);

    programs::run => fn(&str, &[&str]) -> Ran<programs::Output>;
    programs::Error::new => fn(&str, programs::Cause) -> programs::Error;
    |error| (error.name, error.cause) => fn(programs::Error) -> (String, programs::Cause);

    log::write => fn(Level, &str);
    log::debug => fn(u8);
    log::info => fn(u8);
    log::warn => fn(u8);

    Machine::from_folder => fn(Text) -> Machine;
    Machine::link => for<'a> fn(&'a Machine, &str, &str) -> &'a Machine;
    Machine::node => for<'a> fn(&'a Machine, &str, u32, u32) -> &'a Machine;
    Machine::unreadable => for<'a> fn(&'a Machine, &str, files::Cause) -> &'a Machine;
    Machine::remove => for<'a> fn(&'a Machine, &str) -> &'a Machine;
    Machine::damage_each_file => fn(&Machine, fn(&str));
    Machine::nvml => fn(&Machine, Snapshot) -> &Machine;
    Machine::program_outcome => for<'a> fn(&'a Machine, &str, &[&str], Outcome) -> &'a Machine;
    Checkup::reboot => fn(&mut Checkup<Echo>);
    Checkup::check => fn(&mut Checkup<Echo>, Trigger) -> Result<Report>;
    |it| (it.device, it.occasion.time, it.state) => fn(Checkup<Echo>) -> (Device, u64, Vec<u8>);

    // The WIT has the fields of these.
    drop => fn((Condition, Candidate, Demand, Account, Pool));
    drop => fn((nvml::Gpu, nvml::Nvlink, nvml::Peer, nvml::Process, nvml::Instance, nvml::Failure));
}

/// Every other function has a default.
struct Least;

impl Discovery for Least {
    fn discover() -> Result<Findings> {
        Echo::discover()
    }
}
