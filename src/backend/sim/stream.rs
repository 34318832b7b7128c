//! The streams, holds and graphs of the simulated machine.

use std::fmt;
use std::sync::Arc;

use super::device::Device;
use super::machine::Machine;
use super::memory::SimMemory;
use super::state::{Mark, Recording, Role, Work};
use crate::backend::{Driver, RawStream, StreamKey, StreamKind, sealed};
use crate::error::Result;
use crate::sync::Ordering;
use crate::sync::unmodelled::AtomicBool;

/// A stream of a [`Sim`](super::Sim). Its work runs only when something waits for it.
pub struct SimStream {
    pub(super) machine: Arc<Machine>,
    context: usize,
    handle: usize,
    owns_handle: bool,
}

impl SimStream {
    pub(super) fn create(device: &Device) -> Arc<Self> {
        let handle = device.machine.lock().create_stream(device.context(), Role::NonBlocking);
        Arc::new(Self {
            machine: device.machine.clone(),
            context: device.context(),
            handle,
            owns_handle: true,
        })
    }

    pub(super) fn named(device: &Device, handle: usize) -> Arc<Self> {
        Arc::new(Self {
            machine: device.machine.clone(),
            context: device.context(),
            handle,
            owns_handle: false,
        })
    }

    pub(super) fn raw(&self) -> RawStream {
        RawStream::new(self.context, self.handle)
    }

    /// The stream's handle, which a later stream may get once this one is destroyed.
    pub fn handle(&self) -> u64 {
        self.handle as u64
    }

    /// Another name for this stream that does not keep it alive, as from `wrap_borrowed_stream`.
    pub fn borrowed(&self) -> Arc<Self> {
        Arc::new(Self { machine: self.machine.clone(), owns_handle: false, ..*self })
    }

    /// Queues a kernel. It must not call the [`Sim`](super::Sim) or a pool on it.
    ///
    /// # Errors
    ///
    /// If the stream is destroyed.
    ///
    /// # Safety
    ///
    /// As for a real launch: the CPU must leave alone, until the kernel has run, the pinned memory
    /// that it touches, and what it writes must be valid for the buffers' types.
    pub unsafe fn launch(
        &self,
        kernel: impl Fn(&mut SimMemory) + Send + Sync + 'static,
    ) -> Result<()> {
        self.submit(Some(Work::Run(Arc::new(kernel)))).map(drop)
    }

    /// Queues work that lasts until the returned guard drops, like a kernel that spins on a flag.
    ///
    /// # Errors
    ///
    /// If the stream is destroyed or capturing.
    pub fn hold(&self) -> Result<SimHold> {
        let open = Arc::new(AtomicBool::new(false));
        self.submit(Some(Work::Gate(open.clone())))?;
        Ok(SimHold { machine: self.machine.clone(), open })
    }

    /// Makes this stream's later work wait for what is queued on `other`. If that is capturing, this
    /// one joins the capture.
    ///
    /// # Errors
    ///
    /// If a stream is destroyed, or the wait would cross a capture's border.
    pub fn join(&self, other: &Self) -> Result<()> {
        let mark = other.submit(None)?;
        self.machine.lock().hold_back(self.raw().into(), mark)
    }

    /// Runs the queued work.
    ///
    /// # Errors
    ///
    /// If the stream is capturing, or stays held for a minute, which is taken for a deadlock.
    pub fn synchronize(&self) -> Result<()> {
        self.machine.wait_for(self.submit(None)?)
    }

    /// Records the stream's later work into a graph, instead of queuing it.
    ///
    /// # Errors
    ///
    /// If the stream is the legacy stream, or is capturing already.
    pub fn begin_capture(&self) -> Result<()> {
        let mut state = self.machine.lock();
        state.begin_capture(self.raw().into())?;
        self.machine.captures.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }

    /// Ends the capture, also on the streams that joined it.
    ///
    /// # Errors
    ///
    /// If there is none, it was invalidated, or the work of a stream that joined was not joined back.
    pub fn end_capture(&self) -> Result<SimGraph> {
        let mut state = self.machine.lock();
        let recording = state.end_capture(self.raw().into());
        self.machine.captures.store(state.captures_under_way(), Ordering::SeqCst);
        Ok(SimGraph(Arc::new(recording?)))
    }

    fn submit(&self, work: Option<Work>) -> Result<Mark> {
        self.machine.fork_epoch.check()?;
        self.machine.lock().submit(self.raw().into(), work)
    }
}

impl Drop for SimStream {
    fn drop(&mut self) {
        if self.owns_handle && !self.machine.fork_epoch.is_inherited() {
            self.machine.lock().destroy_stream(self.raw().into());
        }
    }
}

impl fmt::Debug for SimStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimStream").field("handle", &self.handle).finish_non_exhaustive()
    }
}

impl sealed::Stream for SimStream {
    #[inline]
    fn key(this: &Arc<Self>) -> StreamKey {
        match this.handle {
            RawStream::LEGACY | RawStream::PER_THREAD => {
                [this.context as u64, this.raw().thread_bits()]
            }
            _ => [Arc::as_ptr(this) as u64, 0],
        }
    }

    #[inline]
    fn may_be_capturing(&self) -> bool {
        self.machine.captures.load(Ordering::SeqCst) != 0
    }

    fn kind(&self) -> StreamKind {
        match self.handle {
            RawStream::PER_THREAD => StreamKind::PerThread,
            handle if handle == RawStream::LEGACY || self.owns_handle => StreamKind::Kept,
            _ => StreamKind::Borrowed,
        }
    }

    fn can_be_named_again(&self) -> bool {
        self.handle <= RawStream::PER_THREAD
    }
}

/// Keeps a [`SimStream`] busy until it drops.
#[must_use = "the stream is let go when this drops"]
pub struct SimHold {
    machine: Arc<Machine>,
    open: Arc<AtomicBool>,
}

impl Drop for SimHold {
    fn drop(&mut self) {
        if !self.machine.fork_epoch.is_inherited() {
            let _state = self.machine.lock();
            self.open.store(true, Ordering::SeqCst);
            self.machine.gate_opened.notify_all();
        }
    }
}

impl fmt::Debug for SimHold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimHold").finish_non_exhaustive()
    }
}

/// The work that a [`SimStream`] captured. Its branches run in a different order from launch to launch.
/// It is gone once this is dropped, its launches have run, and the host has waited for something since.
pub struct SimGraph(Arc<Recording>);

impl SimGraph {
    /// Queues the graph's work.
    ///
    /// # Errors
    ///
    /// If the stream is destroyed.
    ///
    /// # Safety
    ///
    /// The pool does not see launches. The CPU must leave alone, until this one has run, the pinned
    /// memory that it touches.
    pub unsafe fn launch(&self, stream: &SimStream) -> Result<()> {
        stream.submit(Some(Work::Launch(self.0.clone()))).map(drop)
    }
}

impl fmt::Debug for SimGraph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimGraph").finish_non_exhaustive()
    }
}
