//! The simulated machine's memory: a page table over host mappings.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use memmap2::{MmapMut, MmapOptions};
use slab::Slab;

use crate::error::{Error, Result, code};
use crate::residency::Residency;

/// Device addresses start here, above any that the host can use.
const DEVICE_BASE: usize = 1 << 57;

/// A simulated machine's device and pinned memory, as work on a [`SimStream`](super::SimStream) sees
/// it. To touch an address that is not mapped, or not open to the stream's device, is a
/// [misuse](super::Sim::misuses).
pub struct SimMemory {
    capacity: usize,
    frames: Slab<Frame>,
    /// By first address.
    mappings: BTreeMap<usize, Mapping>,
    held: BTreeMap<Residency, usize>,
    next_device_address: usize,
    /// The device whose work is running.
    pub(super) device: usize,
    /// Which devices may use which others' segments: (owner, user).
    pub(super) segment_peers: BTreeSet<(usize, usize)>,
    pub(super) misuses: Vec<String>,
}

/// A page or a segment. It lasts while it has a handle or a mapping.
struct Frame {
    residency: Residency,
    len: usize,
    references: usize,
    /// A device frame's contents, once any are written. Pinned memory is at its own address.
    bytes: Option<MmapMut>,
}

struct Mapping {
    frame: usize,
    /// The devices that may use a device page. `None` for a segment.
    users: Option<Vec<usize>>,
}

/// A piece of one mapping.
enum Piece<'a> {
    Written(&'a mut [u8]),
    Blank(usize),
}

impl SimMemory {
    /// Reads `into.len()` bytes.
    pub fn read(&mut self, address: u64, into: &mut [u8]) {
        self.visit(address as usize, into.len(), false, |at, piece| match piece {
            Piece::Written(bytes) => into[at..at + bytes.len()].copy_from_slice(bytes),
            Piece::Blank(len) => into[at..at + len].fill(0),
        });
    }

    /// Writes `from`.
    pub fn write(&mut self, address: u64, from: &[u8]) {
        self.visit(address as usize, from.len(), true, |at, piece| {
            if let Piece::Written(bytes) = piece {
                bytes.copy_from_slice(&from[at..at + bytes.len()]);
            }
        });
    }

    /// Sets `len` bytes to `value`.
    pub fn fill(&mut self, address: u64, len: usize, value: u8) {
        self.visit(address as usize, len, value != 0, |_, piece| {
            if let Piece::Written(bytes) = piece {
                bytes.fill(value);
            }
        });
    }

    /// Copies `len` bytes between ranges that do not overlap.
    pub fn copy(&mut self, to: u64, from: u64, len: usize) {
        const STEP: usize = 1 << 20;
        let mut bytes = vec![0; len.min(STEP)];
        for at in (0..len).step_by(STEP) {
            let bytes = &mut bytes[..STEP.min(len - at)];
            self.read(from + at as u64, bytes);
            self.write(to + at as u64, bytes);
        }
    }

    fn visit(
        &mut self,
        start: usize,
        len: usize,
        will_write: bool,
        mut visit: impl FnMut(usize, Piece),
    ) {
        let mut done = 0;
        while done < len {
            let address = start + done;
            let Some((base, mapping)) = self.mapping_at(address).filter(|(_, m)| self.is_open(m))
            else {
                let device = self.device;
                return self.misuses.push(format!(
                    "device {device} touched {address:#x}, which it has no mapping of"
                ));
            };
            let (offset, frame) = (address - base, mapping.frame);
            let frame = &mut self.frames[frame];
            let part = (frame.len - offset).min(len - done);
            if will_write && frame.bytes.is_none() && frame.residency != Residency::Pinned {
                let bytes = MmapOptions::new().len(frame.len).no_reserve_swap().map_anon();
                frame.bytes =
                    Some(bytes.expect("the host has no addresses left to simulate a page"));
            }
            visit(
                done,
                match &mut frame.bytes {
                    Some(bytes) => Piece::Written(&mut bytes[offset..offset + part]),
                    // SAFETY: the pinned range is mapped, and whoever queued the work vouched for it.
                    None if frame.residency == Residency::Pinned => Piece::Written(unsafe {
                        std::slice::from_raw_parts_mut(
                            std::ptr::with_exposed_provenance_mut(address),
                            part,
                        )
                    }),
                    None => Piece::Blank(part),
                },
            );
            done += part;
        }
    }

    fn mapping_at(&self, address: usize) -> Option<(usize, &Mapping)> {
        let (&base, mapping) = self.mappings.range(..=address).next_back()?;
        (address - base < self.frames[mapping.frame].len).then_some((base, mapping))
    }

    fn is_open(&self, mapping: &Mapping) -> bool {
        match (self.frames[mapping.frame].residency, &mapping.users) {
            (Residency::Device { .. }, Some(users)) => users.contains(&self.device),
            (Residency::Device { ordinal }, None) => {
                ordinal == self.device || self.segment_peers.contains(&(ordinal, self.device))
            }
            (_, users) => users.as_ref().is_none_or(|users| !users.is_empty()),
        }
    }

    pub(super) fn new(capacity: usize) -> Self {
        let (frames, mappings, held, segment_peers, misuses) = Default::default();
        let next_device_address = DEVICE_BASE;
        Self {
            capacity,
            frames,
            mappings,
            held,
            next_device_address,
            device: 0,
            segment_peers,
            misuses,
        }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(super) fn held(&self, residency: Residency) -> usize {
        self.held.get(&residency).copied().unwrap_or(0)
    }

    pub(super) fn is_pageable(&self, address: usize) -> bool {
        address < DEVICE_BASE && self.mapping_at(address).is_none()
    }

    /// One range follows another with no gap, so that a block which spanned two would be noticed.
    pub(super) fn device_addresses(&mut self, len: usize, align: usize) -> usize {
        let start = self.next_device_address.next_multiple_of(align);
        self.next_device_address = start + len;
        start
    }

    pub(super) fn create(&mut self, residency: Residency, len: usize) -> Result<usize> {
        let held = self.held.entry(residency).or_default();
        if len > self.capacity - *held {
            return Err(Error::Driver { call: "allocating", code: code::OUT_OF_MEMORY });
        }
        *held += len;
        Ok(self.frames.insert(Frame { residency, len, references: 1, bytes: None }))
    }

    pub(super) fn release(&mut self, frame: usize) {
        self.frames[frame].references -= 1;
        if self.frames[frame].references == 0 {
            let Frame { residency, len, .. } = self.frames.remove(frame);
            *self.held.entry(residency).or_default() -= len;
        }
    }

    pub(super) fn map(&mut self, address: usize, frame: usize, is_segment: bool) -> Result<()> {
        let last = address + self.frames[frame].len - 1;
        if self.mapping_at(address).is_some()
            || self.mappings.range(address..=last).next().is_some()
        {
            return Err(self.misuse(format!("{address:#x} was mapped twice")));
        }
        self.frames[frame].references += 1;
        self.mappings.insert(address, Mapping { frame, users: (!is_segment).then(Vec::new) });
        Ok(())
    }

    pub(super) fn open(&mut self, start: usize, len: usize, users: &[usize]) {
        for (_, mapping) in self.mappings.range_mut(start..start + len) {
            mapping.users = Some(users.to_vec());
        }
    }

    pub(super) fn unmap(&mut self, address: usize) -> Result<()> {
        let Some(mapping) = self.mappings.remove(&address) else {
            return Err(
                self.misuse(format!("{address:#x} was unmapped, but no mapping starts there"))
            );
        };
        self.release(mapping.frame);
        Ok(())
    }

    pub(super) fn misuse(&mut self, what: String) -> Error {
        self.misuses.push(what);
        Error::Driver { call: "a misused call", code: code::INVALID_HANDLE }
    }
}

impl fmt::Debug for SimMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SimMemory").field("held", &self.held).finish_non_exhaustive()
    }
}
