//! The simulated backend, as a program holds it.

use std::fmt;
use std::sync::Arc;

use super::device::Device;
use super::machine::SimFault;
use super::stream::SimStream;
use crate::backend::{Backend, BackendStream, Call, Driver, RawStream, sealed};
use crate::error::Result;
use crate::residency::Residency;

/// A simulated GPU, for tests and for machines that have none. It says nothing about speed.
///
/// Its streams queue work, and run it only when something waits for it. So memory that is reused too
/// early really is corrupted, every time, and a test can see it. Its memory is host memory that is
/// mapped as it is written: allocating 20 GB costs no RAM.
///
/// ```
/// use stratapool::prelude::*;
///
/// let sim = Sim::new();
/// let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim.clone())?);
/// let numbers = pool.device(&stream).copy_of(&[1_u8, 2, 3])?;
/// let address = numbers.address();
/// // SAFETY: the buffer is alive, and this is its own stream.
/// unsafe { stream.launch(move |memory| memory.fill(address, 2, 9)) }?;
/// assert_eq!(numbers.to_vec()?, [9, 9, 3]);
/// assert!(sim.misuses().is_empty());
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Sim(Arc<Device>);

impl Sim {
    /// Device 0 of a new machine, whose devices have 128 GiB each and which can pin as much.
    pub fn new() -> Self {
        Self::with_memory(128 << 30)
    }

    /// Device 0 of a new machine, whose devices have `bytes` each and which can pin as much.
    pub fn with_memory(bytes: usize) -> Self {
        Self(Arc::new(Device::first(bytes)))
    }

    /// A device of the same machine. There is one for every ordinal.
    pub fn device(&self, ordinal: usize) -> Self {
        Self(Arc::new(self.0.sibling(ordinal)))
    }

    /// A new stream. It takes the handle of a destroyed one where it can, as the driver's do.
    pub fn new_stream(&self) -> Arc<SimStream> {
        SimStream::create(&self.0)
    }

    /// The legacy default stream.
    pub fn default_stream(&self) -> Arc<SimStream> {
        SimStream::named(&self.0, RawStream::LEGACY)
    }

    /// The per-thread default stream, which is a different one on each thread.
    pub fn per_thread_stream(&self) -> Arc<SimStream> {
        SimStream::named(&self.0, RawStream::PER_THREAD)
    }

    /// Runs all the machine's queued work.
    ///
    /// # Errors
    ///
    /// If a stream stays held for a minute, which is taken for a deadlock.
    pub fn synchronize(&self) -> Result<()> {
        self.0.machine.finish_all()
    }

    /// Has `hook` called before each [`Call`] to the machine, outside any lock, in place of any
    /// earlier hook. It may block, or make the call fail.
    pub fn intercept(&self, hook: impl Fn(Call) -> Result<(), SimFault> + Send + Sync + 'static) {
        *self.0.machine.hook.write() = Some(Arc::new(hook));
    }

    /// How much memory of one kind the machine has given out.
    pub fn held_bytes(&self, residency: Residency) -> usize {
        self.0.machine.lock().table().held(residency)
    }

    /// How many created streams have not been destroyed.
    pub fn live_streams(&self) -> usize {
        self.0.machine.lock().live_streams()
    }

    /// What has been done so far that a real driver would refuse, or that would corrupt memory or
    /// break a capture there.
    pub fn misuses(&self) -> Vec<String> {
        self.0.machine.lock().table().misuses.clone()
    }
}

/// Has the machine refuse to make this device any other's peer. As a method, it would be public API.
pub fn refuse_peers(sim: &Sim) {
    sim.0.machine.lock().table().loners.insert(sim.0.ordinal);
}

impl Default for Sim {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Sim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sim").field("ordinal", &self.0.ordinal()).finish_non_exhaustive()
    }
}

impl Backend for Sim {
    type Stream = SimStream;

    fn new_stream(&self) -> Result<Arc<SimStream>> {
        Ok(Sim::new_stream(self))
    }
}

impl BackendStream for SimStream {
    fn synchronize(&self) -> Result<()> {
        SimStream::synchronize(self)
    }
}

impl sealed::Backend for Sim {
    fn driver(&self) -> Arc<dyn Driver> {
        self.0.clone()
    }
}
