//! Launches checked mode's kernel, and reads what it posts.

use std::ffi::c_void;
use std::ptr::{from_ref, null};
use std::sync::Arc;

use super::api::Handle;
use super::context::Context;
use crate::backend::inspect::{Finding, Inspector, Job, Step};
use crate::backend::{Call, CallLog, RawStream};
use crate::error::{Error, Result};
use crate::sync::Ordering::{Acquire, Relaxed};
use crate::sync::unmodelled::{AtomicU64, Mutex};

const PTX: &str = concat!(include_str!("../../../kernels/check.ptx"), "\0");
const SLOTS: usize = 1024;
const THREADS: u32 = 512;

/// As in `kernels/check.cu`. A slot is a ticket, a job, the first address and the count.
#[repr(C)]
struct Mailbox {
    finished: AtomicU64,
    posted: AtomicU64,
    slots: [[AtomicU64; 8]; SLOTS],
}

/// To unload a module or to free pinned memory waits for the whole GPU. So these last as long as
/// their context, and serve the backend's next checked pool.
pub(super) struct Kit {
    kernel: Handle,
    stream: Handle,
    mailbox: Handle,
}

pub(super) type SpareKits = Arc<Mutex<Vec<Kit>>>;

pub(super) struct CudaInspector {
    context: Arc<Context>,
    log: Arc<CallLog>,
    spares: SpareKits,
    kit: Kit,
    queued: AtomicU64,
    /// The number of the next finding to read.
    next: Mutex<u64>,
}

impl CudaInspector {
    /// Loading the kernel can wait for the GPU, so it is done here and not at the first launch.
    pub(super) fn new(
        context: &Arc<Context>,
        log: &Arc<CallLog>,
        spares: &SpareKits,
    ) -> Result<Self> {
        const NON_BLOCKING: u32 = 1;
        const MAPPED: u32 = 2;
        let (api, _entered) = (context.api, context.enter()?);
        let spare = spares.lock().pop();
        let is_new = spare.is_none();
        let mut kit = spare.unwrap_or(Kit { kernel: 0, stream: 0, mailbox: 0 });
        let mut module = 0;
        // SAFETY: both strings end with a zero. No queued kernel has the mailbox.
        unsafe {
            if is_new {
                api.cuModuleLoadData(&mut module, PTX.as_ptr().cast())?;
                api.cuModuleGetFunction(&mut kit.kernel, module, c"inspect".as_ptr())?;
                api.cuStreamCreate(&mut kit.stream, NON_BLOCKING)?;
                api.cuMemHostAlloc(&mut kit.mailbox, size_of::<Mailbox>(), MAPPED)?;
            }
            std::ptr::with_exposed_provenance_mut::<Mailbox>(kit.mailbox).write_bytes(0, 1);
        }
        let (context, log, spares) = (context.clone(), log.clone(), spares.clone());
        Ok(Self { context, log, spares, kit, queued: AtomicU64::new(0), next: Mutex::new(0) })
    }

    /// `None` once a reset has freed it.
    fn mailbox(&self) -> Option<&Mailbox> {
        let mailbox = std::ptr::with_exposed_provenance(self.kit.mailbox);
        // SAFETY: it is zeroed, and lasts as long as the context, which `self` holds.
        (!self.context.was_reset()).then(|| unsafe { &*mailbox })
    }
}

impl Inspector for CudaInspector {
    unsafe fn run(&self, stream: Option<RawStream>, job: Job, step: Step) -> Result<()> {
        self.mailbox().ok_or(Error::WrongContext)?;
        let (api, _entered) = (self.context.api, self.context.enter()?);
        let Kit { kernel, mailbox, .. } = self.kit;
        let handle = stream.map_or(self.kit.stream, |stream| stream.handle);
        let blocks = if step == Step::Retire { (job.len >> 16).clamp(1, 512) as u32 } else { 1 };
        let arguments: [*const c_void; 3] =
            [from_ref(&mailbox).cast(), from_ref(&job).cast(), from_ref(&step).cast()];
        let arguments = arguments.as_ptr();
        self.log.note(Call::Inspect, || {
            // SAFETY: the arguments are the kernel's, and the caller vouches for the job's memory.
            unsafe {
                api.cuLaunchKernel(
                    kernel,
                    blocks,
                    1,
                    1,
                    THREADS,
                    1,
                    1,
                    0,
                    handle,
                    arguments,
                    null(),
                )
            }?;
            self.queued.fetch_add(1, Relaxed);
            // SAFETY: the stream is the kit's own.
            if stream.is_none() { unsafe { api.cuStreamSynchronize(handle) } } else { Ok(()) }
        })
    }

    fn is_idle(&self, stream: RawStream) -> bool {
        // SAFETY: the caller keeps the stream alive.
        let ask = |_entered| unsafe { self.context.api.cuStreamQuery(stream.handle) };
        self.context.was_reset() || self.context.enter().and_then(ask).is_ok()
    }

    fn backlog(&self) -> u64 {
        let finished = self.mailbox().map_or(u64::MAX, |mailbox| mailbox.finished.load(Relaxed));
        self.queued.load(Relaxed).saturating_sub(finished)
    }

    /// If the kernels have come round the ring since the last call, the oldest findings are lost.
    fn collect(&self) -> Vec<Finding> {
        let (mut next, mut findings) = (self.next.lock(), Vec::new());
        let Some(mailbox) = self.mailbox() else { return findings };
        loop {
            let [ticket, words @ ..] = &mailbox.slots[*next as usize % SLOTS];
            let ticket = ticket.load(Acquire);
            if ticket <= *next {
                return findings;
            }
            *next = ticket;
            let [address, len, front, back, holder, first, count] =
                words.each_ref().map(|word| word.load(Relaxed) as usize);
            findings.push(Finding { job: Job { address, len, front, back, holder }, first, count });
        }
    }
}

impl Drop for CudaInspector {
    fn drop(&mut self) {
        // At exit the mailbox may be gone.
        if self.context.api.check_usable().is_ok() && self.backlog() == 0 {
            self.spares.lock().push(Kit { ..self.kit });
        }
    }
}
