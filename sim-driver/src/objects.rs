//! What the driver's handles stand for.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use stratapool::__sim::{Mark, Position, Recording};
use stratapool::Residency;

use crate::host::{Addresses, HostPage};
use crate::status::{Failure, Result};
use crate::thread::{Callback, CaptureMode};

/// A number that no other object has had, so that a stale handle is always noticed.
pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000_0000);
    NEXT.fetch_add(16, Ordering::Relaxed)
}

/// The live objects of one kind. To name any other is a misuse.
pub struct Table<T> {
    kind: &'static str,
    pub all: BTreeMap<usize, T>,
}

impl<T> Table<T> {
    pub fn of(kind: &'static str) -> Self {
        Self { kind, all: BTreeMap::new() }
    }

    pub fn add(&mut self, object: T) -> usize {
        let handle = new_handle();
        self.all.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: usize) -> Result<&mut T> {
        self.all.get_mut(&handle).ok_or_else(|| unknown(self.kind, handle))
    }

    pub fn remove(&mut self, handle: usize) -> Result<T> {
        self.all.remove(&handle).ok_or_else(|| unknown(self.kind, handle))
    }

    /// For a table by address: the last object that starts no later than `address`.
    pub fn before(&self, address: usize) -> Option<(usize, &T)> {
        self.all.range(..=address).next_back().map(|(&start, object)| (start, object))
    }
}

fn unknown(kind: &str, handle: usize) -> Failure {
    Failure::Misuse(format!("{handle:#x} is no live {kind}"))
}

pub struct Device {
    /// The primary context. It keeps its handle when it is reset.
    pub primary: usize,
    pub retains: usize,
    pub default_pool: usize,
    /// The pool that serves an allocation which names none.
    pub current_pool: usize,
}

/// One of the driver's own pools.
#[derive(Default)]
pub struct Pool {
    pub ordinal: usize,
    /// How much idle memory it keeps when the host synchronises.
    pub release_threshold: u64,
    pub peak: PoolUsage,
}

#[derive(Clone, Copy, Default)]
pub struct PoolUsage {
    pub reserved: usize,
    pub used: usize,
}

/// A context that has been started, and not reset or destroyed since.
pub struct Context {
    pub id: u64,
    pub flags: u32,
    /// The device memory that the context itself takes.
    pub frame: usize,
}

pub struct Stream {
    pub context: usize,
    pub flags: u32,
}

pub struct Event {
    pub context: usize,
    pub is_timed: bool,
    pub marks: Vec<Mark>,
    /// When the stream reached the last record, if the event is timed and has been recorded.
    pub reached: Option<Arc<OnceLock<Instant>>>,
}

pub struct Module {
    pub context: usize,
    pub ptx: String,
}

pub struct Function {
    pub module: usize,
    /// The place among [`KERNELS`](crate::kernels::KERNELS).
    pub kernel: usize,
}

/// It lasts while the program has a handle to it or a mapping of it.
pub struct Page {
    pub frame: usize,
    pub len: usize,
    pub residency: Residency,
    pub host: Option<HostPage>,
    /// The `CUmemAllocationHandleType`s that it can be exported as.
    pub handle_types: u32,
    /// The address of its [`Share`], once it is exported or imported.
    pub share: Option<usize>,
    pub handles: usize,
    pub mappings: usize,
}

pub struct Mapping {
    pub page: usize,
    pub len: usize,
    pub devices: BTreeSet<usize>,
}

/// Device memory that other processes have too.
pub struct Share {
    pub ordinal: usize,
    /// The bytes, and after them the device's ordinal.
    pub file: File,
    /// What the file and this process's copy both held when they last met.
    pub agreed: Vec<u8>,
}

pub struct Segment {
    pub context: usize,
    pub len: usize,
    pub kind: SegmentKind,
    pub id: usize,
    /// The flags that host memory was allocated or registered with.
    pub host_flags: u32,
    pub syncs_memops: bool,
}

pub enum SegmentKind {
    Device,
    /// Device memory of one of the driver's own pools, and what it waits for once it is freed.
    Pooled(usize, Option<Freed>),
    /// Another process's device memory: its IPC handle, and how many times that is open.
    Opened(IpcHandle, usize),
    Managed(#[expect(dead_code, reason = "held for its drop")] Addresses),
    Host(#[expect(dead_code, reason = "held for its drop")] Addresses),
    Registered,
}

/// `CUipcMemHandle`.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct IpcHandle {
    pub signature: [u8; 48],
    pub process: u32,
    pub descriptor: i32,
    pub segment_id: usize,
}

pub enum Freed {
    After(Position),
    InGraph(Weak<Graph>),
}

/// A capture that is under way.
pub struct Capture {
    pub context: usize,
    /// The queue and the thread on which it began.
    pub origin: u64,
    pub thread: usize,
    pub mode: CaptureMode,
    pub graph: usize,
}

/// Its handle, its executables and their queued launches share a graph.
#[derive(Default)]
pub struct Graph {
    /// Set when the capture ends.
    pub recording: OnceLock<Arc<Recording>>,
    pub objects: Mutex<Vec<Arc<UserObject>>>,
}

/// Each of the program's references, and each of a graph's, is an `Arc`.
pub struct UserObject(pub Callback);

/// The last reference drops under the driver's lock, and the program's code must not run there.
static DESTRUCTORS: Mutex<Vec<Callback>> = Mutex::new(Vec::new());

impl Drop for UserObject {
    fn drop(&mut self) {
        DESTRUCTORS.lock().unwrap().push(self.0);
    }
}

pub fn run_destructors() {
    let due = std::mem::take(&mut *DESTRUCTORS.lock().unwrap());
    due.into_iter().for_each(Callback::call);
}
