//! Checked mode's kernel, simulated.

use std::sync::Arc;

use super::device::Device;
use super::memory::SimMemory;
use crate::backend::inspect::{Bytes, Finding, Inspector, Job, Step};
use crate::backend::{Call, Driver, RawStream};
use crate::error::Result;
use crate::sync::unmodelled::Mutex;

pub(super) struct SimInspector {
    device: Device,
    mailbox: Arc<Mutex<Mailbox>>,
}

#[derive(Default)]
struct Mailbox {
    queued: u64,
    finished: u64,
    findings: Vec<Finding>,
}

impl SimInspector {
    pub(super) fn new(device: Device) -> Self {
        Self { device, mailbox: Arc::default() }
    }
}

impl Inspector for SimInspector {
    unsafe fn run(&self, stream: Option<RawStream>, job: Job, step: Step) -> Result<()> {
        let mailbox = self.mailbox.clone();
        let kernel = move |memory: &mut SimMemory| {
            let findings = job.run(step, memory);
            let mut mailbox = mailbox.lock();
            mailbox.findings.extend(findings);
            mailbox.finished += 1;
        };
        self.device.call(Call::Inspect, || {
            if let Some(stream) = stream {
                self.device.queue(stream, Arc::new(kernel))?;
            } else {
                let mut state = self.device.machine.lock();
                state.table().device = self.device.ordinal();
                kernel(&mut state.memory);
            }
            self.mailbox.lock().queued += 1;
            Ok(())
        })
    }

    /// Its queues never fill, which is all that the caller wants to know.
    fn is_idle(&self, _: RawStream) -> bool {
        true
    }

    fn backlog(&self) -> u64 {
        let mailbox = self.mailbox.lock();
        mailbox.queued.saturating_sub(mailbox.finished)
    }

    fn collect(&self) -> Vec<Finding> {
        std::mem::take(&mut self.mailbox.lock().findings)
    }
}

/// The kernel's work, from its arguments as words. Each finding is its first address and its count.
pub fn inspect(memory: &mut SimMemory, job: [usize; 5], step: usize) -> Vec<[usize; 2]> {
    let [address, len, front, back, holder] = job;
    let step = [Step::Paint, Step::VerifyGuards, Step::Retire, Step::VerifyPoison][step];
    let findings = Job { address, len, front, back, holder }.run(step, memory);
    findings.iter().map(|finding| [finding.first, finding.count]).collect()
}

impl Bytes for SimMemory {
    fn read(&mut self, address: usize, into: &mut [u8]) {
        Self::read(self, address as u64, into);
    }

    fn fill(&mut self, address: usize, len: usize, value: u8) {
        Self::fill(self, address as u64, len, value);
    }
}
