//! A backend with no GPU behind it.
// Only `__sim` makes the machine's parts reachable, and it is not public API.
#![allow(missing_debug_implementations, clippy::exhaustive_enums, clippy::exhaustive_structs)]

mod clock;
mod device;
mod driver;
mod graph;
pub(crate) mod handle;
pub(crate) mod inspect;
mod machine;
pub(crate) mod memory;
#[doc(hidden)]
pub(crate) mod page_table;
#[doc(hidden)]
pub(crate) mod state;
mod stream;

pub use handle::Sim;
pub use machine::SimFault;
pub use memory::SimMemory;
pub use stream::{SimGraph, SimHold, SimStream};
