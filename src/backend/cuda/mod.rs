//! The backend for real GPUs. It knows contexts, streams and events by the driver's handles alone.

mod api;
mod capture;
mod clock;
mod context;
mod device;
mod driver;
mod event;
mod inspect;
pub(crate) mod library;
mod memory;
mod stream;

pub(crate) use api::{Api, FILE_DESCRIPTOR, Fill, Grant, Handle, Location};
pub use capture::announce_capture;
pub(crate) use capture::{
    Capturers, beside_captures, change_captures, on_interposed, unless_capturing,
};
pub(crate) use context::Context;
pub(crate) use device::{Device, Frontend};
pub use driver::Cuda;
pub(crate) use event::{CudaFence, DriverEvent, EventCache};
pub(crate) use memory::can_share_pages;
pub(crate) use stream::{BareStream, kind_of, may_be_capturing, raw_handle};
