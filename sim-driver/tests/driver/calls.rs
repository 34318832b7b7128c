//! Calls to the driver by name, with every argument as a word.

use std::process::{Command, Output};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::Library;

pub const NON_BLOCKING: usize = 1;
pub const NOT_READY: u32 = 600;

pub fn address_of(name: &str) -> usize {
    // SAFETY: the driver's initialisers are safe to run.
    static DRIVER: LazyLock<Library> =
        LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());
    // SAFETY: the symbol is read only as an address.
    *unsafe { DRIVER.get::<usize>(name) }.unwrap()
}

pub fn call(name: &str, arguments: &[usize]) -> u32 {
    type Entry = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> u32;
    let [a, b, c, d, e, f] = std::array::from_fn(|at| arguments.get(at).copied().unwrap_or(0));
    // SAFETY: the tests pass each call's own arguments. Up to six go in registers, where a call
    // ignores those that it does not take.
    unsafe { std::mem::transmute::<usize, Entry>(address_of(name))(a, b, c, d, e, f) }
}

#[track_caller]
pub fn ok(name: &str, arguments: &[usize]) {
    assert_eq!(call(name, arguments), 0, "{name}");
}

/// Makes a call whose first argument is its result.
#[track_caller]
pub fn get(name: &str, others: &[usize]) -> usize {
    let mut result = 0;
    ok(name, &[&[out(&mut result)], others].concat());
    result
}

/// Makes a call whose second and last argument is its result.
#[track_caller]
pub fn ask(name: &str, subject: usize) -> usize {
    let mut result = 0;
    ok(name, &[subject, out(&mut result)]);
    result
}

pub fn out<T>(place: &mut T) -> usize {
    std::ptr::from_mut(place).expose_provenance()
}

pub fn pointer<T: ?Sized>(value: &T) -> usize {
    std::ptr::from_ref(value).expose_provenance()
}

/// Starts the driver, and makes a device's primary context current.
pub fn enter(device: usize) -> usize {
    ok("cuInit", &[0]);
    let context = get("cuDevicePrimaryCtxRetain", &[device]);
    ok("cuCtxSetCurrent", &[context]);
    context
}

pub fn byte_at(address: usize) -> u8 {
    let mut byte = 0;
    ok("cuMemcpyDtoH_v2", &[out(&mut byte), address, 1]);
    byte
}

/// Holds, captures and injected failures reach the whole process, so tests take turns.
pub fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the calling test again in a new process, and there runs `body` and exits.
pub fn alone(case: &str, body: impl FnOnce()) -> Option<Output> {
    match std::env::var("SIM_DRIVER_TEST_CASE") {
        Ok(chosen) if chosen == case => {
            body();
            std::process::exit(0)
        }
        Ok(_) => None,
        Err(_) => {
            let test = std::thread::current().name().unwrap().to_owned();
            let mut command = Command::new(std::env::current_exe().unwrap());
            command.args([&test, "--exact", "--ignored", "--nocapture"]);
            Some(command.env("SIM_DRIVER_TEST_CASE", case).output().unwrap())
        }
    }
}

/// Checks that `body` aborts its process, with a complaint that has these words.
#[track_caller]
pub fn aborts(words: &str, body: impl FnOnce()) {
    use std::os::unix::process::ExitStatusExt;
    if let Some(Output { status, stderr, .. }) = alone(words, body) {
        let said = String::from_utf8_lossy(&stderr);
        assert!(status.signal() == Some(libc::SIGABRT) && said.contains(words), "{status}: {said}");
    }
}

/// Checks that `body` passes in a process of its own, with a complaint that has these words.
#[track_caller]
pub fn complains(words: &str, body: impl FnOnce()) {
    if let Some(Output { status, stderr, .. }) = alone(words, body) {
        let said = String::from_utf8_lossy(&stderr);
        assert!(status.success() && said.contains(words), "{status}: {said}");
    }
}
