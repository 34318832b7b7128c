//! The global pools, for callers that name a block by its address and a stream by its handle.

#![expect(clippy::missing_errors_doc, reason = "it is not public API, and `Error` lists the cases")]
#![expect(missing_debug_implementations, reason = "it is not public API")]

mod addresses;
mod blocks;
mod chunks;
mod deferred;
mod devices;
mod error;
#[cfg(target_os = "linux")]
mod exchange;
pub(crate) mod global;
mod moving;
mod private;
mod settings;
#[cfg(target_os = "linux")]
pub(crate) mod sharing;

pub use crate::backend::cuda::announce_capture;
pub(crate) use addresses::Addresses;
pub use blocks::Blocks;
pub(crate) use blocks::DEVICE_ALIGN;
pub use devices::{Caller, Device};
pub use error::Error;
pub use private::PrivatePool;
pub use settings::Limited;
#[cfg(target_os = "linux")]
pub use sharing::IpcHandle;
