//! Hands a target to libFuzzer, which `cargo xtask fuzz` links into the test programs.

#![allow(unsafe_code, reason = "libFuzzer has a C interface")]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{env, fs, panic, process, ptr, slice, thread};

use proptest::strategy::{BoxedStrategy, Strategy, ValueTree};
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rustix::time::{ClockId, clock_gettime};

use super::Mutant;
use super::edits::{Edit, edit};

/// The processor time that one input may take, in code that is instrumented and not optimised.
const MOST_TIME: Duration = Duration::from_secs(5);
/// An input of libFuzzer's begins with the number of its example.
const HEADER: usize = 2;

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *const *const c_char,
        test: extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
    fn LLVMFuzzerMutate(data: *mut u8, size: usize, capacity: usize) -> usize;
}

struct Target {
    examples: &'static [&'static [u8]],
    read: &'static dyn Fn(&Mutant) -> bool,
    edits: BoxedStrategy<Edit>,
    random: TestRunner,
}

thread_local! {
    /// libFuzzer calls back on the thread that started it, and passes no context.
    static TARGET: RefCell<Option<Target>> = const { RefCell::new(None) };
}

static INPUTS_BEGUN: AtomicU64 = AtomicU64::new(0);

/// Ends the process when the time is over or an input fails.
pub fn run(examples: &[&[u8]], read: &dyn Fn(&Mutant) -> bool) {
    let Ok(arguments) = env::var(crate::FUZZ_ARGUMENTS) else { return };
    let corpus = Path::new(arguments.lines().next_back().unwrap());
    for (of, example) in examples.iter().enumerate() {
        let input = [&u16::try_from(of).unwrap().to_le_bytes(), *example].concat();
        fs::write(corpus.join(format!("example-{of}")), input).unwrap();
    }

    // As in the daemon, a panic on any thread aborts. libFuzzer then saves the input.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
    thread::spawn(abort_when_stuck);

    let config = Config { rng_seed: RngSeed::Random, ..Config::default() };
    // SAFETY: this only lengthens two lifetimes, and this function ends the process.
    let (examples, read) = unsafe {
        type Borrowed<'a> = (&'a [&'a [u8]], &'a dyn Fn(&Mutant) -> bool);
        std::mem::transmute::<Borrowed<'_>, Borrowed<'static>>((examples, read))
    };
    let (edits, random) = (edit().boxed(), TestRunner::new(config));
    TARGET.set(Some(Target { examples, read, edits, random }));

    let words = ["fuzz"].into_iter().chain(arguments.lines());
    let words = Vec::from_iter(words.map(|word| CString::new(word).unwrap()));
    let pointers = Vec::from_iter(words.iter().map(|word| word.as_ptr()).chain([ptr::null()]));
    let (mut count, mut pointer) = (words.len() as c_int, pointers.as_ptr());
    // SAFETY: these are the arguments of a C program's `main`, and they outlive the call.
    process::exit(unsafe { LLVMFuzzerRunDriver(&mut count, &mut pointer, test) });
}

extern "C" fn test(data: *const u8, size: usize) -> c_int {
    // SAFETY: libFuzzer passes a buffer of this size, which is never null.
    let input = unsafe { slice::from_raw_parts(data, size) };
    let Some((of, bytes)) = input.split_first_chunk::<HEADER>() else { return 0 };
    INPUTS_BEGUN.fetch_add(1, Ordering::Relaxed);
    TARGET.with_borrow(|target| {
        let Target { examples, read, .. } = target.as_ref().unwrap();
        let of = usize::from(u16::from_le_bytes(*of)) % examples.len();
        read(&Mutant { of, bytes: bytes.into() });
    });
    0
}

/// libFuzzer's mutations know the operands of the code's comparisons, and ours know numbers, words
/// and lines. Each makes half of the changes.
#[unsafe(no_mangle)]
extern "C" fn LLVMFuzzerCustomMutator(
    data: *mut u8,
    size: usize,
    capacity: usize,
    seed: u32,
) -> usize {
    if size < HEADER || seed.is_multiple_of(2) {
        // SAFETY: the arguments are libFuzzer's own.
        return unsafe { LLVMFuzzerMutate(data, size, capacity) };
    }
    // SAFETY: libFuzzer passes a buffer whose first `size` bytes are the input.
    let mut bytes = unsafe { slice::from_raw_parts(data, size) }[HEADER..].to_vec();
    TARGET.with_borrow_mut(|target| {
        let Target { examples, edits, random, .. } = target.as_mut().unwrap();
        edits.new_tree(random).unwrap().current().apply(&mut bytes, examples);
    });
    bytes.truncate(capacity - HEADER);
    // SAFETY: the buffer has room for `capacity` bytes.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), data.add(HEADER), bytes.len()) };
    HEADER + bytes.len()
}

/// libFuzzer's own limit goes by the wall clock, so a busy machine would trip it. Its alarm would
/// also reach the test harness's main thread, where libFuzzer ignores it.
fn abort_when_stuck() {
    const TICK: Duration = Duration::from_millis(250);
    const MOST_TICKS: u32 = 480;
    let used = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
    loop {
        let (input, start) = (INPUTS_BEGUN.load(Ordering::Relaxed), used());
        let mut ticks = 0;
        while INPUTS_BEGUN.load(Ordering::Relaxed) == input {
            assert!(used() - start < MOST_TIME, "an input took {MOST_TIME:?} of processor time");
            assert!(ticks < MOST_TICKS, "an input has been waiting for {:?}", TICK * ticks);
            thread::sleep(TICK);
            ticks += 1;
        }
    }
}
