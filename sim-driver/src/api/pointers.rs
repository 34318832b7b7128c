//! What an address is.

use std::ffi::c_void;

use stratapool::Residency;

use crate::abi::{Out, entry_points};
use crate::driver::{Driver, device_of, driver};
use crate::objects::SegmentKind;
use crate::status::*;

const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;

/// What the driver tells of an address. For an unknown one, all of it is 0.
#[derive(Default)]
struct Facts {
    address: usize,
    /// Null for a page, and for a block of a pool.
    context: usize,
    ordinal: usize,
    is_pinned: bool,
    is_managed: bool,
    has_ipc_handle: bool,
    syncs_memops: bool,
    host_flags: u32,
    handle_types: u32,
    id: usize,
    pool: usize,
    /// The start and length of the segment, or of a page's mapping.
    mapping: (usize, usize),
    /// The start and length of the segment, or of a page's whole reservation.
    range: (usize, usize),
}

impl Facts {
    fn of(driver: &Driver, address: usize) -> Option<Self> {
        Self::of_segment(driver, address).or_else(|| Self::of_page(driver, address))
    }

    fn of_segment(driver: &Driver, address: usize) -> Option<Self> {
        let (start, segment) = driver.segment_at(address)?;
        Some(Self {
            address,
            context: segment.pool().map_or(segment.context, |_| 0),
            ordinal: device_of(segment.context),
            is_pinned: matches!(segment.kind, SegmentKind::Host(_) | SegmentKind::Registered),
            is_managed: matches!(segment.kind, SegmentKind::Managed(_)),
            has_ipc_handle: matches!(segment.kind, SegmentKind::Device),
            syncs_memops: segment.syncs_memops,
            host_flags: segment.host_flags,
            handle_types: 0,
            id: segment.id,
            pool: segment.pool().unwrap_or(0),
            mapping: (start, segment.len),
            range: (start, segment.len),
        })
    }

    fn of_page(driver: &Driver, address: usize) -> Option<Self> {
        let (start, mapping) = driver.mapping_at(address)?;
        let (page, (_, range)) =
            (&driver.pages.all[&mapping.page], driver.reservations.before(address)?);
        Some(Self {
            address,
            ordinal: if let Residency::Device { ordinal } = page.residency { ordinal } else { 0 },
            is_pinned: page.residency == Residency::Pinned,
            handle_types: page.handle_types,
            id: mapping.page,
            mapping: (start, mapping.len),
            range: (range.start, range.len),
            ..Self::default()
        })
    }

    fn has_host_pointer(&self) -> bool {
        self.is_pinned || self.is_managed
    }

    /// Writes a `CUpointer_attribute`.
    ///
    /// # Safety
    ///
    /// `to` is null, or has room for the attribute's type.
    unsafe fn write(&self, which: u32, to: *mut c_void) -> Result {
        let narrow = |value: u32| value.to_ne_bytes().to_vec();
        let wide = |value: usize| value.to_ne_bytes().to_vec();
        let if_known = |value| if self.address == 0 { 0 } else { value };
        let bytes = match which {
            1 => wide(self.context),                                   // CONTEXT
            2 => narrow(if_known(if self.is_pinned { 1 } else { 2 })), // MEMORY_TYPE
            3 => wide(self.address),                                   // DEVICE_POINTER
            HOST_POINTER => wide(if self.has_host_pointer() { self.address } else { 0 }),
            SYNC_MEMOPS => narrow(self.syncs_memops.into()),
            7 => wide(self.id),                       // BUFFER_ID
            8 => narrow(self.is_managed.into()),      // IS_MANAGED
            9 => narrow(self.ordinal as u32),         // DEVICE_ORDINAL
            10 => narrow(self.has_ipc_handle.into()), // IS_LEGACY_CUDA_IPC_CAPABLE
            11 => wide(self.range.0),                 // RANGE_START_ADDR
            12 => wide(self.range.1),                 // RANGE_SIZE
            13 => narrow(if_known(1)),                // MAPPED
            14 => wide(self.handle_types as usize),   // ALLOWED_HANDLE_TYPES
            16 => narrow(if_known(3)),                // ACCESS_FLAGS
            17 => wide(self.pool),                    // MEMPOOL_HANDLE
            18 => wide(self.mapping.1),               // MAPPING_SIZE
            19 => wide(self.mapping.0),               // MAPPING_BASE_ADDR
            _ => return Err(NOT_SUPPORTED.into()),
        };
        require(!to.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller's promise.
        unsafe { to.cast::<u8>().copy_from(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }
}

fn known(address: usize) -> Result<Facts> {
    Ok(Facts::of(&*driver()?, address).ok_or(INVALID_VALUE)?)
}

entry_points! {
    /// For an address within a mapped page, the real driver gives the start of the page.
    fn cuMemHostGetDevicePointer_v2(on_device: Out<usize>, address: usize, _flags: u32) {
        require(known(address)?.is_pinned, INVALID_VALUE)?;
        on_device.set(driver()?.mapping_at(address).map_or(address, |(start, _)| start))
    }

    fn cuMemHostGetFlags(flags: Out<u32>, address: usize) {
        const DEVICEMAP: u32 = 2;
        let facts = known(address)?;
        require(facts.is_pinned, INVALID_VALUE)?;
        // With unified addresses, all pinned memory is mapped.
        flags.set(facts.host_flags | DEVICEMAP)
    }

    /// If it is asked for neither result, it succeeds for any address.
    fn cuMemGetAddressRange_v2(start: Out<usize>, len: Out<usize>, address: usize) {
        let facts = Facts::of(&*driver()?, address);
        require(facts.is_some() || (start.is_null() && len.is_null()), NOT_FOUND)?;
        let Facts { mapping, .. } = facts.unwrap_or_default();
        start.offer(mapping.0);
        len.offer(mapping.1);
        Ok(())
    }

    fn cuPointerGetAttribute(value: *mut c_void, which: u32, address: usize) {
        let facts = known(address)?;
        require(which != HOST_POINTER || facts.has_host_pointer(), INVALID_VALUE)?;
        // SAFETY: the caller passes room for the attribute.
        unsafe { facts.write(which, value) }
    }

    /// Unlike the call for one attribute, it succeeds where there is nothing to tell.
    fn cuPointerGetAttributes(count: u32, which: *const u32, values: *const *mut c_void, address: usize) {
        let facts = Facts::of(&*driver()?, address).unwrap_or_default();
        require(!which.is_null() && !values.is_null(), INVALID_VALUE)?;
        // SAFETY: the caller passes `count` of each, and room for each attribute.
        (0..count as usize).try_for_each(|at| unsafe { facts.write(*which.add(at), *values.add(at)) })
    }

    fn cuPointerSetAttribute(value: Option<&u32>, which: u32, address: usize) {
        let mut driver = driver()?;
        require(which == SYNC_MEMOPS, INVALID_VALUE)?;
        require(driver.mapping_at(address).is_none(), NOT_SUPPORTED)?;
        let (start, _) = driver.segment_at(address).ok_or(INVALID_VALUE)?;
        driver.segments.get(start)?.syncs_memops = *value.ok_or(INVALID_VALUE)? != 0;
        Ok(())
    }
}
