//! Virtual memory: addresses, pages, mappings and access.
//!
//! A reservation is a range of the process's own addresses, since it may get host pages.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::fd::{BorrowedFd, IntoRawFd};

use stratapool::Residency;

use crate::abi::{Out, entry_points};
use crate::driver::{Driver, driver};
use crate::host::{Addresses, HostPage};
use crate::objects::{Mapping, Page};
use crate::sharing::describe;
use crate::status::{Failure, INVALID_VALUE, NOT_SUPPORTED, Result, forbid, require};

const GRANULARITY: usize = 2 << 20;
/// The one `CUmemAllocationHandleType` that a page can be exported as.
const POSIX_FILE_DESCRIPTOR: u32 = 1;

/// `CUmemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Location {
    kind: u32,
    id: i32,
}

/// The start of a `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
}

/// `CUmemAccessDesc`.
#[repr(C)]
struct Grant {
    location: Location,
    flags: u32,
}

/// The host has one NUMA node.
fn residency(driver: &mut Driver, Location { kind, id }: Location) -> Result<Residency> {
    const DEVICE: u32 = 1;
    const HOST_NUMA: u32 = 3;
    match (kind, id) {
        (DEVICE, _) => driver.device(id).map(|_| Residency::Device { ordinal: id as usize }),
        (HOST_NUMA, 0) => Ok(Residency::Pinned),
        _ => Err(INVALID_VALUE.into()),
    }
}

fn check_whole_pages(len: usize) -> Result {
    require(len > 0 && len.is_multiple_of(GRANULARITY), INVALID_VALUE)
}

fn reservation(driver: &Driver, start: usize, len: usize) -> Result<&Addresses> {
    let range = driver.reservations.before(start).map(|(_, range)| range);
    let outside = || Failure::Misuse(format!("{start:#x} is in no reservation that has {len} B"));
    range.filter(|range| range.contains(start, len)).ok_or_else(outside)
}

/// The start and length of each mapping of a range, which they must fill exactly.
fn mappings(driver: &mut Driver, start: usize, len: usize) -> Result<Vec<(usize, usize)>> {
    let (mut found, mut at) = (Vec::new(), start);
    while at < start + len {
        let len = driver.mappings.get(at)?.len;
        found.push((at, len));
        at += len;
    }
    forbid(at != start + len, "the range ends inside a mapping").map(|()| found)
}

/// A page by a handle that the program has not released.
fn held(driver: &mut Driver, handle: usize) -> Result<&mut Page> {
    let page = driver.pages.get(handle)?;
    forbid(page.handles == 0, "the page's handle was released").map(|()| page)
}

fn create(
    driver: &mut Driver,
    residency: Residency,
    len: usize,
    handle_types: u32,
) -> Result<usize> {
    let host = (residency == Residency::Pinned).then(|| HostPage::new(len)).transpose()?;
    let frame = driver.machine.table().create(residency, len)?;
    let page =
        Page { frame, len, residency, host, handle_types, share: None, handles: 1, mappings: 0 };
    Ok(driver.pages.add(page))
}

fn destroy_if_unused(driver: &mut Driver, handle: usize) -> Result {
    if let Page { handles: 0, mappings: 0, frame, share, .. } = *driver.pages.get(handle)? {
        if let Some(address) = share {
            driver.shares.remove(address)?;
            driver.machine.table().unmap(address)?;
        }
        driver.machine.table().release(frame);
        driver.pages.remove(handle)?;
    }
    Ok(())
}

/// Shares a page through a file, at an address that the program never sees.
fn share(driver: &mut Driver, handle: usize, file: Option<File>) -> Result<usize> {
    let page = driver.pages.get(handle)?;
    let Residency::Device { ordinal } = page.residency else { return Err(NOT_SUPPORTED.into()) };
    if let Some(address) = page.share {
        return Ok(address);
    }
    let (table, len) = (driver.machine.table(), page.len);
    let address = table.device_addresses(len, GRANULARITY);
    table.map(address, page.frame, true)?;
    page.share = Some(address);
    driver.share(address, len, ordinal, file).map(|()| address)
}

fn set_access(driver: &mut Driver, start: usize, len: usize, grant: &Grant) -> Result {
    let user = residency(driver, grant.location)?;
    for (start, len) in mappings(driver, start, len)? {
        let Mapping { page, devices, .. } = driver.mappings.get(start)?;
        let page = driver.pages.get(*page)?;
        match (user, grant.flags) {
            (Residency::Device { ordinal }, 0) => _ = devices.remove(&ordinal),
            (Residency::Device { ordinal }, _) => _ = devices.insert(ordinal),
            _ => require(page.host.is_some(), INVALID_VALUE)?,
        }
        let (is_host, devices) = (page.host.is_some(), Vec::from_iter(devices.iter().copied()));
        driver.machine.table().open(start, len, &devices);
        // The machine's devices reach a host page through the CPU's mapping, so any grant opens that.
        if is_host {
            reservation(driver, start, len)?.open(start, len)?;
        }
    }
    Ok(())
}

entry_points! {
    fn cuMemGetAllocationGranularity(bytes: Out<usize>, of: Option<&Properties>, _option: u32) {
        residency(&mut *driver()?, of.ok_or(INVALID_VALUE)?.location)?;
        bytes.set(GRANULARITY)
    }

    fn cuMemAddressReserve(start: Out<usize>, len: usize, align: usize, _hint: usize, _flags: u64) {
        let mut driver = driver()?;
        check_whole_pages(len)?;
        require(align == 0 || align.is_power_of_two(), INVALID_VALUE)?;
        let range = Addresses::reserve(len, align.max(GRANULARITY))?;
        start.set(range.start)?;
        driver.reservations.all.insert(range.start, range);
        Ok(())
    }

    fn cuMemAddressFree(start: usize, len: usize) {
        let mut driver = driver()?;
        forbid(driver.reservations.remove(start)?.len != len, "the reservation has another length")?;
        forbid(driver.mappings.all.range(start..start + len).count() > 0, "a page is still mapped")
    }

    fn cuMemCreate(created: Out<usize>, len: usize, properties: Option<&Properties>, _flags: u64) {
        const PINNED: u32 = 1;
        let (mut driver, properties) = (driver()?, properties.ok_or(INVALID_VALUE)?);
        driver.check_fault()?;
        check_whole_pages(len)?;
        require(properties.kind == PINNED, INVALID_VALUE)?;
        require(properties.handle_types <= POSIX_FILE_DESCRIPTOR, NOT_SUPPORTED)?;
        let residency = residency(&mut driver, properties.location)?;
        created.set(create(&mut driver, residency, len, properties.handle_types)?)
    }

    fn cuMemRelease(page: usize) {
        let mut driver = driver()?;
        held(&mut driver, page)?.handles -= 1;
        destroy_if_unused(&mut driver, page)
    }

    fn cuMemRetainAllocationHandle(retained: Out<usize>, address: usize) {
        let mut driver = driver()?;
        let page = driver.mapping_at(address).ok_or(INVALID_VALUE)?.1.page;
        driver.pages.get(page)?.handles += 1;
        retained.set(page)
    }

    fn cuMemExportToShareableHandle(descriptor: Out<i32>, page: usize, kind: u32, _flags: u64) {
        let mut driver = driver()?;
        let allowed = held(&mut driver, page)?.handle_types;
        require(kind == POSIX_FILE_DESCRIPTOR && kind == allowed, INVALID_VALUE)?;
        let address = share(&mut driver, page, None)?;
        descriptor.set(driver.shares.get(address)?.file.try_clone()?.into_raw_fd())
    }

    fn cuMemImportFromShareableHandle(imported: Out<usize>, descriptor: usize, kind: u32) {
        let mut driver = driver()?;
        require(kind == POSIX_FILE_DESCRIPTOR && descriptor as i32 >= 0, INVALID_VALUE)?;
        // SAFETY: the caller keeps the descriptor open during the call.
        let file = unsafe { BorrowedFd::borrow_raw(descriptor as i32) }.try_clone_to_owned()?.into();
        let (len, ordinal) = describe(&file)?;
        check_whole_pages(len)?;
        let page = create(&mut driver, Residency::Device { ordinal }, len, kind)?;
        share(&mut driver, page, Some(file))?;
        imported.set(page)
    }

    fn cuMemMap(start: usize, len: usize, offset: usize, page: usize, _flags: u64) {
        let mut driver = driver()?;
        let Page { frame, len: whole, .. } = *held(&mut driver, page)?;
        forbid((offset, len) != (0, whole), "a page must be mapped whole")?;
        forbid(!start.is_multiple_of(GRANULARITY), "the address is not aligned")?;
        driver.machine.table().map(start, frame, false)?;
        let range = reservation(&driver, start, len)?;
        driver.pages.all[&page].host.iter().try_for_each(|host| range.map(start, host))?;
        driver.pages.get(page)?.mappings += 1;
        driver.mappings.all.insert(start, Mapping { page, len, devices: BTreeSet::new() });
        Ok(())
    }

    /// Read-only access counts as full access.
    fn cuMemSetAccess(start: usize, len: usize, grants: *const Grant, count: usize) {
        let mut driver = driver()?;
        require(!grants.is_null() && count > 0, INVALID_VALUE)?;
        // SAFETY: the caller passes `count` grants.
        let grants = unsafe { std::slice::from_raw_parts(grants, count) };
        grants.iter().try_for_each(|grant| set_access(&mut driver, start, len, grant))
    }

    /// It waits for nothing, so queued work that still uses the range will fault.
    fn cuMemUnmap(start: usize, len: usize) {
        let mut driver = driver()?;
        for (start, len) in mappings(&mut driver, start, len)? {
            driver.machine.table().unmap(start)?;
            let handle = driver.mappings.remove(start)?.page;
            let page = driver.pages.get(handle)?;
            page.mappings -= 1;
            if page.host.is_some() {
                reservation(&driver, start, len)?.unmap(start, len)?;
            }
            destroy_if_unused(&mut driver, handle)?;
        }
        Ok(())
    }
}
