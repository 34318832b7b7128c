//! The seam between the pool and a driver. Nothing above it calls one.
//!
//! The layers above are not generic: they see a backend as a [`Driver`], its memory as a
//! [`Source`], and its streams as [`AnyStream`]s.

mod calls;
pub(crate) mod cuda;
mod driver;
mod huge;
pub(crate) mod inspect;
mod polling;
mod rows;
pub(crate) mod sim;
mod source;
mod stream;
pub(crate) mod system;

use std::fmt;
use std::sync::Arc;

pub(crate) use calls::CallLog;
pub use calls::{Call, Calls};
pub(crate) use driver::{Capture, Driver, Event, Fence, Graph, Stopwatch};
pub(crate) use polling::{about_to_poll, is_polling};
pub(crate) use rows::{Rows, Shape};
pub(crate) use source::{Page, Segment, Source};
pub use stream::StreamToken;
pub(crate) use stream::{AnyStream, RawStream, StreamKey, StreamKind};

/// What a [`Pool`](crate::Pool) runs on: [`Cuda`](crate::Cuda), or [`Sim`](crate::Sim) where there
/// is no GPU. Code that is generic over it can be tested on the one and run on the other.
///
/// ```
/// use std::sync::Arc;
/// use stratapool::prelude::*;
///
/// fn echo<B: Backend>(pool: &Pool<B>, stream: &Arc<B::Stream>) -> Result<Vec<u8>, Error> {
///     pool.device(stream).copy_of(b"ping")?.to_vec()
/// }
///
/// let sim = Sim::new();
/// assert_eq!(echo(&Pool::builder().build(sim.clone())?, &sim.new_stream())?, b"ping");
/// assert_eq!(sim.calls().count(stratapool::Call::Copy), 2);
/// # Ok::<(), Error>(())
/// ```
///
/// The trait is sealed, and the driver behind it cannot be reached:
///
/// ```compile_fail,E0624
/// fn reach(backend: impl stratapool::Backend) {
///     backend.driver();
/// }
/// ```
#[expect(private_bounds, reason = "a public supertrait's methods could be called through a bound")]
pub trait Backend: sealed::Backend + Clone + fmt::Debug + Send + Sync + 'static {
    /// The backend's streams, which the pool takes as `&Arc<Self::Stream>`.
    type Stream: sealed::Stream + fmt::Debug;

    /// The calls that pools have made through this backend and its clones.
    fn calls(&self) -> Calls {
        self.driver().log().snapshot()
    }
}

pub(crate) mod sealed {
    use super::*;

    pub(crate) trait Backend {
        fn driver(&self) -> Arc<dyn Driver>;
    }

    /// See [`AnyStream`], which is this trait for an `Arc` of unknown type.
    pub(crate) trait Stream: Sized + Send + Sync + 'static {
        fn key(this: &Arc<Self>) -> StreamKey;
        fn may_be_capturing(&self) -> bool;
        fn kind(&self) -> StreamKind;
        /// Whether the program could make a new `Arc` with this one's key.
        fn can_be_named_again(&self) -> bool;
    }
}
