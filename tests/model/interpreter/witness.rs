//! The work that the model queues, which notices memory that was reused too early, when it finally runs.
//!
//! It does so in two ways. Patterns in real bytes follow copies and moved pages, but only sample a
//! large block. A list of who has touched which addresses misses nothing, as far as addresses go.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use stratapool::{Residency, SimMemory};

/// One allocation, live or not.
#[derive(Clone, Copy, Debug)]
pub struct Tenant {
    /// Later allocations have higher numbers.
    pub number: u64,
    pub address: u64,
    pub len: usize,
    pub padded: usize,
    pub device: usize,
    pub residency: Residency,
    pub is_combined: bool,
    /// The capture in which it was allocated.
    pub capture: Option<u64>,
}

impl Tenant {
    pub fn end(&self) -> u64 {
        self.address + self.len as u64
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.address.max(other.address) < self.end().min(other.end())
    }

    /// The offsets that hold its pattern.
    fn samples(&self) -> impl Iterator<Item = Range<usize>> {
        let len = self.len;
        let width = if len <= 16 << 10 { len } else { 256 };
        let starts = (0..len).step_by(256 << 10).chain([len - width]);
        starts.map(move |start| start..len.min(start + width))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Touch {
    Write(u8),
    Expect(u8),
    /// A read that nothing orders after the block's writes, so any value will do.
    Peek,
}

#[derive(Clone, Default)]
pub struct Witness(Arc<Mutex<Notes>>);

#[derive(Default)]
struct Notes {
    moved_in: Vec<Tenant>,
    breaches: Vec<String>,
}

impl Witness {
    pub fn kernel(
        &self,
        tenant: Tenant,
        touch: Touch,
    ) -> impl Fn(&mut SimMemory) + Send + Sync + 'static {
        let witness = self.clone();
        move |memory| {
            let intact = tenant.samples().all(|sample| {
                let address = tenant.address + sample.start as u64;
                if let Touch::Write(value) = touch {
                    memory.fill(address, sample.len(), value);
                }
                let mut bytes = vec![0; sample.len()];
                memory.read(address, &mut bytes);
                holds(&bytes, touch)
            });
            witness.note(tenant, touch, intact);
        }
    }

    pub fn host_write(&self, tenant: Tenant, bytes: &mut [u8], value: u8) {
        tenant.samples().for_each(|sample| bytes[sample].fill(value));
        self.note(tenant, Touch::Write(value), true);
    }

    pub fn host_read(&self, tenant: Tenant, bytes: &[u8], touch: Touch) {
        self.note(tenant, touch, tenant.samples().all(|sample| holds(&bytes[sample], touch)));
    }

    pub fn breaches(&self) -> Vec<String> {
        self.0.lock().unwrap().breaches.clone()
    }

    fn note(&self, tenant: Tenant, touch: Touch, intact: bool) {
        let Notes { moved_in, breaches } = &mut *self.0.lock().unwrap();
        if !intact {
            breaches.push(format!("{touch:?} found other bytes in {tenant:x?}"));
        }
        // The blocks of one graph take turns in each replay.
        let shares_graph =
            |other: &Tenant| tenant.capture.is_some() && other.capture == tenant.capture;
        let mut later = moved_in.iter().filter(|other| other.number > tenant.number);
        if let Some(heir) = later.find(|other| other.overlaps(&tenant) && !shares_graph(other)) {
            breaches.push(format!("{touch:?} of {tenant:x?} ran after work on {heir:x?}"));
        }
        if !matches!(touch, Touch::Peek) && moved_in.iter().all(|t| t.number != tenant.number) {
            moved_in.push(tenant);
        }
    }
}

fn holds(bytes: &[u8], touch: Touch) -> bool {
    match touch {
        Touch::Expect(value) => bytes.iter().all(|&byte| byte == value),
        Touch::Write(_) | Touch::Peek => true,
    }
}
