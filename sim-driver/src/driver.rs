//! The driver's shared state, and the rules that many calls have in common.

use std::collections::BTreeMap;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use stratapool::__sim::{Mark, Position, State, StreamName, Work};
use stratapool::Residency;

use crate::host::Addresses;
use crate::objects::*;
use crate::status::*;
use crate::thread::{CAPTURE_MODE, CaptureMode, NULL_STREAM, PER_THREAD};
use crate::{process, thread};

/// The most memory that a device has, and the most that can be pinned. It costs RAM only where it is written.
pub const CAPACITY: usize = 80 << 30;

static DRIVER: OnceLock<Mutex<Driver>> = OnceLock::new();

pub struct Driver {
    pub machine: State,
    pub devices: Vec<Device>,
    /// The memory of each device.
    pub device_bytes: usize,
    pub contexts: Table<Context>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub modules: Table<Module>,
    pub functions: Table<Function>,
    pub pools: Table<Pool>,
    pub pages: Table<Page>,
    /// These four are by first address.
    pub reservations: Table<Addresses>,
    pub mappings: Table<Mapping>,
    pub segments: Table<Segment>,
    pub shares: Table<Share>,
    /// By the machine's number for each.
    pub captures: BTreeMap<u64, Capture>,
    pub graphs: Table<Arc<Graph>>,
    pub executables: Table<Arc<Graph>>,
    pub user_objects: Table<Vec<Arc<UserObject>>>,
    /// Queued work has used an illegal address. As on a GPU, the process never recovers.
    pub has_faulted: bool,
    pub controls: Controls,
}

/// What tests set and read through the `sim*` entry points.
#[derive(Default)]
pub struct Controls {
    /// Opens the holds that are queued.
    pub released: Arc<AtomicBool>,
    /// Set while work runs because the host blocks for it.
    pub host_waits: Arc<AtomicBool>,
    pub fails_next_record: bool,
    pub contexts_started: u32,
}

/// The driver's lock. Its release prints what the machine has complained of.
pub struct Locked(MutexGuard<'static, Driver>);

pub fn start(device_count: usize, device_bytes: usize) {
    let (mut machine, mut pools) = (State::new(CAPACITY), Table::of("memory pool"));
    // The machine has one capacity for all its memory, so a smaller device is a partly filled one.
    for ordinal in 0..device_count {
        let filler = machine.table().create(Residency::Device { ordinal }, CAPACITY - device_bytes);
        filler.expect("the device is empty");
    }
    let device = |ordinal| {
        let pool = pools.add(Pool { ordinal, ..Pool::default() });
        Device { primary: new_context(ordinal), retains: 0, default_pool: pool, current_pool: pool }
    };
    let driver = Driver {
        machine,
        devices: (0..device_count).map(device).collect(),
        device_bytes,
        contexts: Table::of("context"),
        streams: Table::of("stream"),
        events: Table::of("event"),
        modules: Table::of("module"),
        functions: Table::of("function"),
        pools,
        pages: Table::of("page"),
        reservations: Table::of("range of addresses"),
        mappings: Table::of("mapping"),
        segments: Table::of("allocation"),
        shares: Table::of("shared memory"),
        captures: BTreeMap::new(),
        graphs: Table::of("graph"),
        executables: Table::of("executable graph"),
        user_objects: Table::of("user object"),
        has_faulted: false,
        controls: Controls::default(),
    };
    DRIVER.get_or_init(|| Mutex::new(driver));
}

/// Locks the driver for a call that the program begins.
pub fn driver() -> Result<Locked> {
    process::check_callable()?;
    require(DRIVER.get().is_some(), NOT_INITIALIZED).map(|()| relock())
}

/// Locks a driver that has started, for work that is under way.
pub fn relock() -> Locked {
    Locked(DRIVER.wait().lock().unwrap())
}

/// The machine reads a context's device from its handle.
pub fn new_context(ordinal: usize) -> usize {
    ordinal << 48 | new_handle()
}

pub fn device_of(context: usize) -> usize {
    context >> 48
}

impl Driver {
    pub fn device(&mut self, ordinal: i32) -> Result<&mut Device> {
        Ok(self.devices.get_mut(ordinal as usize).ok_or(INVALID_DEVICE)?)
    }

    pub fn check_fault(&self) -> Result {
        require(!self.has_faulted, ILLEGAL_ADDRESS)
    }

    /// The thread's current context, which must be usable.
    pub fn context(&self) -> Result<usize> {
        let context = thread::current_context().ok_or(INVALID_CONTEXT)?;
        require(self.contexts.all.contains_key(&context), CONTEXT_IS_DESTROYED)?;
        self.check_fault().map(|()| context)
    }

    /// A default stream is that of the current context. A created one needs no current context.
    pub fn stream(&mut self, handle: usize) -> Result<StreamName> {
        let handle = if handle == 0 { NULL_STREAM.get() } else { handle };
        let context =
            if handle <= PER_THREAD { self.context()? } else { self.streams.get(handle)?.context };
        self.check_fault().map(|()| StreamName { context, handle })
    }

    pub fn capture_on(&mut self, stream: StreamName) -> Result<Option<u64>> {
        let queue = self.machine.resolve(stream)?;
        Ok(self.machine.capture_of(queue))
    }

    /// Queues or captures `work`, if there is any, and returns what an event after it stands for.
    pub fn submit(&mut self, stream: StreamName, work: Option<Work>) -> Result<Mark> {
        let queue = self.machine.resolve(stream)?;
        if let Some(capture) = self.machine.blocking_capture(queue) {
            self.machine.break_capture(capture, "the legacy stream was used");
            return Err(STREAM_CAPTURE_IMPLICIT.into());
        }
        let is_broken = self.machine.capture_of(queue).is_some_and(|id| self.machine.is_broken(id));
        require(!is_broken, STREAM_CAPTURE_INVALIDATED)?;
        Ok(self.machine.submit(stream, work)?)
    }

    /// Fails, and invalidates them, if there are captures that the call is `against`.
    pub fn refuse_during(&mut self, why: &str, against: impl Fn(u64, &Capture) -> bool) -> Result {
        let mut outcome = Ok(());
        for (&id, _) in self.captures.iter().filter(|&(&id, capture)| against(id, capture)) {
            self.machine.break_capture(id, why);
            outcome = Err(STREAM_CAPTURE_UNSUPPORTED.into());
        }
        outcome
    }

    /// For the calls that `cuThreadExchangeStreamCaptureMode` documents as potentially unsafe.
    pub fn check_capture_mode(&mut self) -> Result {
        use CaptureMode::{Global, Relaxed};
        let (mode, thread) = (CAPTURE_MODE.get(), thread::id());
        self.refuse_during("its mode forbids a call that was made", |_, capture| {
            let is_own = capture.thread == thread && capture.mode != Relaxed;
            mode != Relaxed && (is_own || (mode, capture.mode) == (Global, Global))
        })
    }

    /// Where the marks lie, for the host to ask about or to wait for.
    pub fn positions(&mut self, marks: &[Mark]) -> Result<Vec<Position>> {
        self.check_fault()?;
        self.check_capture_mode()?;
        let position = |&mark| match mark {
            Mark::Blank => None,
            Mark::At(position) => Some(Ok(position)),
            Mark::Captured(capture, _) => {
                Some(Err(self.machine.break_capture(capture, "the host asked for its work").into()))
            }
        };
        marks.iter().filter_map(position).collect()
    }

    /// The end of each of a context's streams, none of which may be capturing.
    pub fn ends_of(&mut self, context: usize) -> Result<Vec<Position>> {
        let why = "a call covered its whole context";
        self.refuse_during(why, |_, capture| capture.context == context)?;
        Ok(self.machine.ends(|other| other == context))
    }

    /// Its queued work still runs. A capture that began on it is abandoned.
    pub fn destroy_stream(&mut self, handle: usize) -> Result {
        let stream = StreamName { context: self.streams.remove(handle)?.context, handle };
        let queue = self.machine.resolve(stream)?;
        if let Some(capture) = self.take_capture_begun_on(queue) {
            self.graphs.remove(capture.graph)?;
            _ = self.machine.end_capture(stream);
        }
        self.machine.destroy_stream(stream);
        Ok(())
    }

    fn take_capture_begun_on(&mut self, queue: u64) -> Option<Capture> {
        let id = self.machine.capture_of(queue).filter(|id| self.captures[id].origin == queue)?;
        self.captures.remove(&id)
    }
}

impl Deref for Locked {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        &self.0
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Driver {
        &mut self.0
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        self.machine.table().misuses.drain(..).for_each(complain);
        self.machine.take_spent();
    }
}
