//! The one trait that programs see of a backend.

use std::fmt;

use super::{Calls, sealed};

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
