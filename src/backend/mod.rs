//! The seam between the pool and a driver. Nothing above it calls one.
//!
//! The layers above are not generic: they see a backend as a [`Driver`], its memory as a
//! [`Source`], and its streams as [`AnyStream`]s.

mod calls;
pub(crate) mod cuda;
mod driver;
mod huge;
pub(crate) mod inspect;
pub(crate) mod lifetimes;
mod polling;
mod public;
mod rows;
pub(crate) mod sealed;
pub(crate) mod sim;
mod stream;
pub(crate) mod system;
mod whole_pages;

pub(crate) use calls::CallLog;
pub use calls::{Call, Calls};
pub(crate) use driver::{Capture, Driver, Event, Fence, Graph, Page, Segment, Source, Stopwatch};
pub(crate) use polling::{about_to_poll, is_polling};
pub use public::{Backend, BackendStream};
pub(crate) use rows::{Rows, Shape};
pub use stream::StreamToken;
pub(crate) use stream::{AnyStream, RawStream, StreamKey, StreamKind};
pub(crate) use whole_pages::WholePages;
