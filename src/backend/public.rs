//! The one trait that programs see of a backend.

use std::fmt;
use std::sync::Arc;

use super::{Calls, sealed};
use crate::error::Result;

/// What a [`Pool`](crate::Pool) runs on: [`Cuda`](crate::Cuda), or [`Sim`](crate::Sim) where there
/// is no GPU. Code that is generic over it can be tested on the one and run on the other.
///
/// ```
/// use stratapool::prelude::*;
///
/// fn echo<B: Backend>(pool: &Pool<B>) -> Result<Vec<u8>, Error> {
///     let stream = pool.backend().new_stream()?;
///     let message = pool.device(&stream).copy_of(b"ping")?;
///     stream.synchronize()?;
///     message.to_vec()
/// }
///
/// let sim = Sim::new();
/// assert_eq!(echo(&Pool::builder().build(sim.clone())?)?, b"ping");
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
    type Stream: BackendStream;

    /// A new stream on the backend's device.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    fn new_stream(&self) -> Result<Arc<Self::Stream>>;

    /// The calls that pools have made through this backend and its clones.
    fn calls(&self) -> Calls {
        self.driver().log().snapshot()
    }
}

/// A stream of a [`Backend`]: cudarc's `CudaStream`, or a [`SimStream`](crate::SimStream). The trait is
/// sealed.
#[expect(private_bounds, reason = "a public supertrait's methods could be called through a bound")]
pub trait BackendStream: sealed::Stream + fmt::Debug {
    /// Blocks until the stream's queued work has run.
    ///
    /// # Errors
    ///
    /// If the stream is capturing, or the driver fails.
    fn synchronize(&self) -> Result<()>;
}
