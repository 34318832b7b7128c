//! The simulated machine's memory: a page table over host mappings.

use std::collections::{BTreeMap, BTreeSet};

use memmap2::{MmapMut, MmapOptions};
use slab::Slab;

use crate::error::{Error, Result, code};
use crate::residency::Residency;

/// Device addresses start here, above any that the host can use.
const DEVICE_BASE: usize = 1 << 57;

pub struct PageTable {
    capacity: usize,
    frames: Slab<Frame>,
    /// By first address.
    mappings: BTreeMap<usize, Mapping>,
    pub(super) held: BTreeMap<Residency, usize>,
    next_device_address: usize,
    /// The device whose work is running.
    pub device: usize,
    /// Which devices may use which others' segments: (owner, user).
    pub segment_peers: BTreeSet<(usize, usize)>,
    /// The devices that can be no other's peer.
    pub loners: BTreeSet<usize>,
    pub misuses: Vec<String>,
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
pub(super) enum Piece<'a> {
    Written(&'a mut [u8]),
    Blank(usize),
}

impl PageTable {
    pub(super) fn visit(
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

    pub fn new(capacity: usize) -> Self {
        let (frames, mappings, held, segment_peers, loners, misuses) = Default::default();
        let next_device_address = DEVICE_BASE;
        Self {
            capacity,
            frames,
            mappings,
            held,
            next_device_address,
            device: 0,
            segment_peers,
            loners,
            misuses,
        }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn held(&self, residency: Residency) -> usize {
        self.held.get(&residency).copied().unwrap_or(0)
    }

    pub fn is_pageable(&self, address: usize) -> bool {
        address < DEVICE_BASE && self.mapping_at(address).is_none()
    }

    /// One range follows another with no gap, so that a block which spanned two would be noticed.
    pub fn device_addresses(&mut self, len: usize, align: usize) -> usize {
        let start = self.next_device_address.next_multiple_of(align);
        self.next_device_address = start + len;
        start
    }

    pub fn create(&mut self, residency: Residency, len: usize) -> Result<usize> {
        let held = self.held.entry(residency).or_default();
        if len > self.capacity - *held {
            return Err(Error::Driver { call: "allocating", code: code::OUT_OF_MEMORY });
        }
        *held += len;
        Ok(self.frames.insert(Frame { residency, len, references: 1, bytes: None }))
    }

    pub fn release(&mut self, frame: usize) {
        self.frames[frame].references -= 1;
        if self.frames[frame].references == 0 {
            let Frame { residency, len, .. } = self.frames.remove(frame);
            *self.held.entry(residency).or_default() -= len;
        }
    }

    pub fn map(&mut self, address: usize, frame: usize, is_segment: bool) -> Result<()> {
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

    /// Fails unless all these devices can use the same memory.
    pub fn check_grants(&self, users: &[usize]) -> Result<()> {
        let is_refused = users
            .iter()
            .any(|user| self.loners.contains(user) && users.iter().any(|other| other != user));
        if is_refused {
            Err(Error::Driver { call: "granting access", code: code::INVALID_VALUE })
        } else {
            Ok(())
        }
    }

    pub fn open(&mut self, start: usize, len: usize, users: &[usize]) {
        for (_, mapping) in self.mappings.range_mut(start..start + len) {
            mapping.users = Some(users.to_vec());
        }
    }

    pub fn unmap(&mut self, address: usize) -> Result<()> {
        let Some(mapping) = self.mappings.remove(&address) else {
            return Err(
                self.misuse(format!("{address:#x} was unmapped, but no mapping starts there"))
            );
        };
        self.release(mapping.frame);
        Ok(())
    }

    pub fn misuse(&mut self, what: String) -> Error {
        self.misuses.push(what);
        Error::Driver { call: "a misused call", code: code::INVALID_HANDLE }
    }
}
