#![doc = include_str!("../README.md")]
//!
//! # Features
//!
//! | feature | adds |
//! | --- | --- |
//! | `serde` | `Serialize` for statistics and reports |
//! | `cli` | the `stratapool` command, and `serde` |
//!
//! # What is stable
//!
//! Later versions keep these working:
//!
//! - Every public item of this crate, and the field names that `serde` writes.
//! - The `STRATAPOOL_*` variables, and the trace format.
//! - The command's arguments, exit codes and JSON fields.
//! - The C header, also for programs that are compiled already, and the Python package's names that
//!   have no leading underscore.
//!
//! They may add items, variants, fields and columns. They may change any text that is meant for
//! people, the order of an enum's variants, where blocks are placed, how much is cached, and which
//! driver calls are made.
//!
//! cudarc 0.19, bytemuck 1 and, with its feature, serde 1 are the only dependencies whose types and
//! traits show in the interface. A move to cudarc 0.20 would be a breaking release.
//!
//! # Layers
//!
//! A module uses only those in the rows below its own. `docs/architecture.md` follows a request through
//! them, and has the glossary.
//!
//! | modules | job |
//! | --- | --- |
//! | `interop`, `interpose` | cudarc's contexts, streams and traits; standing in for the driver's calls |
//! | `raw`, `arena` | the global pools, and their blocks by address; per-worker scratch |
//! | `pool` | the public pools, and their configuration |
//! | `buffer`, `report` | typed buffers; who holds what, as data and as text |
//! | `bump` | the allocator behind CPU scratch |
//! | `allocator` | the one trait, and its block |
//! | `copy`, `debug` | the pool's own copies; recording, checked mode and pass-through mode |
//! | `store` | one kind of memory: the warm path, misses, trims and statistics |
//! | `cache` | the blocks of one stream or thread |
//! | `heap`, `order` | pages and segments; who may touch a block, and when |
//! | `policy`, `request` | tuning constants and decisions; what is asked of an allocator |
//! | `backend`, `tag` | the only code that calls a driver: `Cuda` or `Sim`; the text of tags |
//! | `range`, `list`, `size`, `process` | the range allocator; a list that only grows; sizes as text; forks and exit |
//! | `thread` | the identity of threads |
//! | `sync`, `error` | locks and atomics; errors |
//! | `stats` | figures |
//! | `residency` | where memory is |
#![warn(missing_debug_implementations, clippy::missing_errors_doc)]
#![warn(clippy::exhaustive_enums, clippy::exhaustive_structs)]
#![cfg_attr(not(interposes), allow(dead_code, unused_imports))]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("CUDA needs a 64-bit target");

mod allocator;
mod arena;
mod backend;
mod buffer;
mod bump;
mod cache;
mod copy;
mod debug;
mod error;
mod heap;
mod interop;
#[cfg(interposes)]
mod interpose;
mod list;
mod order;
mod policy;
mod pool;
mod process;
mod range;
mod raw;
mod report;
mod request;
mod residency;
mod size;
mod stats;
mod store;
mod sync;
mod tag;
mod thread;

/// The version of cudarc whose types this crate takes.
pub use cudarc;

pub use allocator::{Allocator, Block};
pub use arena::{CpuScope, CpuWorker, GpuScope, GpuWorker};
pub use backend::cuda::Cuda;
pub use backend::sim::{Sim, SimFault, SimGraph, SimHold, SimMemory, SimStream};
pub use backend::{Backend, BackendStream, Call, Calls, StreamToken};
pub use buffer::{
    DeviceArray, DeviceBuffer, DeviceView, HostBuffer, OnStream, PinnedArray, PinnedBuffer,
    PinnedRead, PinnedView, PinnedWrite, PitchedArray, PitchedBuffer, PitchedView, Transfer,
};
pub use error::{Error, OutOfMemory, Result};
pub use heap::HeapMode;
pub use interop::{PooledStream, global};
pub use pool::{
    Builder, DeviceAllocator, HostPool, Partition, PartitionGuard, PinnedAllocator, Pool, Timer,
    Timing,
};
pub use report::{HeapInfo, MemoryReport, Report};
pub use request::{Access, Request};
pub use residency::Residency;
pub use size::parse_size;
pub use stats::{Allocation, Damage, Owner, Share, Stats, Usage};

/// What the C library is built on. It is not public API, and any version may change it.
#[doc(hidden)]
pub mod __raw {
    #[cfg(target_os = "linux")]
    pub use crate::raw::IpcHandle;
    pub use crate::raw::PrivatePool;
    pub use crate::raw::{Blocks, Caller, Device, Error, Limited, announce_capture};
}

/// What [`adopt!`] and `stratapool run` are built on. It is not public API.
#[cfg(interposes)]
#[doc(hidden)]
pub mod __interpose {
    pub use crate::interpose::entry_points::*;
    pub use crate::interpose::{at_end, check_variables};
}

/// The parts of [`Sim`] that `sim-driver` puts behind the driver's ABI. This is not public API.
#[doc(hidden)]
pub mod __sim {
    pub use crate::backend::sim::handle::refuse_peers;
    pub use crate::backend::sim::inspect::inspect;
    pub use crate::backend::sim::memory::table_of;
    pub use crate::backend::sim::state::{
        Mark, Position, Recording, Role, State, StreamName, Work,
    };
}

/// For this project's tests. It is not public API.
#[doc(hidden)]
pub use pool::validate as __validate;

/// Runs the manual's examples as tests.
#[cfg(doctest)]
#[doc = include_str!("../docs/memory.md")]
#[doc = include_str!("../docs/moving.md")]
#[doc = include_str!("../docs/streams.md")]
#[doc = include_str!("../docs/transfers.md")]
struct Manual;

/// The names that most programs need.
pub mod prelude {
    pub use crate::{
        Access, Allocator, Backend, BackendStream, Block, CpuWorker, Cuda, DeviceArray,
        DeviceBuffer, DeviceView, Error, GpuWorker, HeapMode, HostBuffer, HostPool, PinnedArray,
        PinnedBuffer, PinnedView, PitchedArray, PitchedBuffer, PitchedView, Pool, PooledStream,
        Request, Residency, Sim, Transfer,
    };
}
