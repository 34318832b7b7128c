//! A device's memory and pinned memory, from the driver.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::api::{Api, FILE_DESCRIPTOR, Grant, Location, PageProperties};
use super::device::Device;
use crate::backend::huge::HugePages;
use crate::backend::{Call, Driver, Page, Segment, Source, system};
use crate::error::{Error, Result, code};
use crate::sync::unmodelled::Mutex;

const REGISTERED_AT_HOST_ADDRESS: u32 = 91;
const VIRTUAL_MEMORY_SUPPORTED: u32 = 102;
const FILE_DESCRIPTORS_SUPPORTED: u32 = 103;
const RDMA_WITH_VIRTUAL_MEMORY: u32 = 110;
const HOST_NUMA_ID: u32 = 134;
const MAX_NUMA_NODES: i32 = 64;

/// Whether a device can map pages, and hand them to another process.
pub(crate) fn can_share_pages(api: &Api, device: i32) -> bool {
    [VIRTUAL_MEMORY_SUPPORTED, FILE_DESCRIPTORS_SUPPORTED]
        .iter()
        .all(|&it| api.attribute(it, device) == Some(1))
}

pub(super) struct Memory {
    device: Arc<Device>,
    properties: PageProperties,
    /// Who is given access to each mapping.
    users: Mutex<Vec<Location>>,
    /// The memory behind the segments of kind [`Segment::Huge`].
    registered: Mutex<Vec<HugePages>>,
    /// The length of each segment and each reserved range, by its start.
    ranges: Mutex<BTreeMap<usize, usize>>,
}

impl Memory {
    pub(super) fn on_device(device: Arc<Device>) -> Self {
        let id = device.context.device;
        let here = Location { kind: Location::DEVICE, id };
        let rdma = device.api.attribute(RDMA_WITH_VIRTUAL_MEMORY, id) == Some(1);
        let is_exportable = can_share_pages(device.api, id);
        let mut memory = Self::new(device, here, vec![here]);
        memory.properties.rdma_capable = rdma.into();
        memory.properties.handle_types = if is_exportable { FILE_DESCRIPTOR } else { 0 };
        memory
    }

    /// On the NUMA node nearest the device, and open to every device. A grant needs no context.
    pub(super) fn on_host(device: Arc<Device>) -> Self {
        let node = device.api.attribute(HOST_NUMA_ID, device.context.device);
        let here = Location { kind: Location::HOST_NUMA, id: node.unwrap_or(0).max(0) };
        let devices = (0..device.api.device_count())
            .map(|id| Location { kind: Location::DEVICE, id: id as i32 });
        Self::new(device, here, devices.chain([here]).collect())
    }

    /// The same, with no access for the CPU. The driver then copies it as it does device memory.
    pub(super) fn on_host_for_devices(device: Arc<Device>) -> Self {
        let memory = Self::on_host(device);
        memory.users.lock().retain(|user| user.kind == Location::DEVICE);
        memory
    }

    fn new(device: Arc<Device>, location: Location, users: Vec<Location>) -> Self {
        const PINNED: u32 = 1;
        let properties = PageProperties {
            kind: PINNED,
            handle_types: 0,
            location,
            win32_metadata: 0,
            compression: 0,
            rdma_capable: 0,
            reserved: [0; 6],
        };
        let (registered, ranges) = Default::default();
        Self { device, properties, users: Mutex::new(users), registered, ranges }
    }

    fn is_host(&self) -> bool {
        self.properties.location.kind == Location::HOST_NUMA
    }

    fn register_huge_pages(&self, len: usize) -> Result<usize> {
        const PORTABLE_AND_MAPPED: u32 = 1 | 2;
        let (api, id) = (self.device.api, self.device.context.device);
        api.check_usable()?;
        if api.attribute(REGISTERED_AT_HOST_ADDRESS, id) != Some(1) {
            return Err(Error::Unsupported("the device cannot use registered memory in place"));
        }
        let node = api.attribute(HOST_NUMA_ID, id).and_then(|node| node.try_into().ok());
        let pages = HugePages::new(len, node)?;
        let start = pages.start;
        // SAFETY: the pages stay mapped until they are unregistered.
        self.call(Call::AllocateSegment, |api| unsafe {
            api.cuMemHostRegister_v2(start, len, PORTABLE_AND_MAPPED)
        })?;
        self.registered.lock().push(pages);
        Ok(start)
    }

    fn call(&self, call: Call, make: impl FnOnce(&Api) -> Result<()>) -> Result<()> {
        let _entered = self.device.context.enter()?;
        self.device.log.note(call, || make(self.device.api))
    }
}

// SAFETY, for the calls below: the heap passes only ranges and pages that it got from this source, and
// unmaps or frees them only once nothing can touch them.
#[expect(clippy::undocumented_unsafe_blocks, reason = "one note serves them all")]
impl Source for Memory {
    fn capacity(&self) -> usize {
        if self.is_host() { system::memory_allowed() } else { self.device.capacity }
    }

    fn origin(&self) -> usize {
        if self.is_host() { 1 } else { 2 + self.device.context.ordinal }
    }

    fn shortage(&self, bytes: usize) -> Option<usize> {
        let _entered = self.device.context.enter().ok().filter(|_| !self.is_host())?;
        let (mut free, mut total) = (0, 0);
        unsafe { self.device.api.cuMemGetInfo_v2(&mut free, &mut total) }.ok()?;
        // The driver's own pools give up their idle memory only for a real request.
        let is_found = || self.create_page(bytes).and_then(|page| self.release_page(page)).is_ok();
        (free < bytes && !is_found()).then_some(free)
    }

    fn holds(&self, address: usize) -> bool {
        let ranges = self.ranges.lock();
        ranges.range(..=address).next_back().is_some_and(|(start, len)| address - start < *len)
    }

    fn address_budget(&self) -> usize {
        self.capacity().saturating_mul(4).min(256 << 30)
    }

    fn check_paging(&self, page_size: usize) -> Result<()> {
        let (api, id) = (self.device.api, self.device.context.device);
        let _entered = self.device.context.enter()?;
        if api.attribute(VIRTUAL_MEMORY_SUPPORTED, id) != Some(1) {
            return Err(Error::Unsupported("the device has no virtual memory management"));
        }
        let mut granularity = 0;
        unsafe { api.cuMemGetAllocationGranularity(&mut granularity, &self.properties, 0) }?;
        if !page_size.is_multiple_of(granularity) {
            return Err(Error::Unsupported("the device maps only larger pages"));
        }
        let start = self.reserve_addresses(granularity, granularity)?;
        let tried = self.create_page(granularity).and_then(|page| {
            let mapped = self.map(start, granularity, &page);
            let opened = mapped
                .and_then(|()| self.open(start, granularity).and(self.unmap(start, granularity)));
            opened.and(self.release_page(page))
        });
        tried.and(self.free_addresses(start, granularity))
    }

    fn reserve_addresses(&self, len: usize, align: usize) -> Result<usize> {
        let mut start = 0;
        self.call(Call::ReserveAddresses, |api| unsafe {
            api.cuMemAddressReserve(&mut start, len, align, 0, 0)
        })?;
        self.ranges.lock().insert(start, len);
        Ok(start)
    }

    fn free_addresses(&self, start: usize, len: usize) -> Result<()> {
        self.ranges.lock().remove(&start);
        self.call(Call::FreeAddresses, |api| unsafe { api.cuMemAddressFree(start, len) })
    }

    fn create_page(&self, size: usize) -> Result<Page> {
        let mut page = 0;
        let mut create = |id| {
            let location = Location { id, ..self.properties.location };
            let properties = PageProperties { location, ..self.properties };
            self.call(Call::CreatePage, |api| unsafe {
                api.cuMemCreate(&mut page, size, &properties, 0)
            })
        };
        let nearest = self.properties.location.id;
        match create(nearest) {
            // The driver keeps to the node that it is given, and a far one is better than none.
            Err(full) if full.is_refusal() && self.is_host() => {
                (0..MAX_NUMA_NODES)
                    .any(|node| node != nearest && create(node).is_ok())
                    .then_some(())
                    .ok_or(full)?;
            }
            outcome => outcome?,
        }
        Ok(Page(page))
    }

    fn release_page(&self, page: Page) -> Result<()> {
        self.call(Call::ReleasePage, |api| unsafe { api.cuMemRelease(page.0) })
    }

    fn map(&self, address: usize, size: usize, page: &Page) -> Result<()> {
        self.call(Call::MapPage, |api| unsafe { api.cuMemMap(address, size, 0, page.0, 0) })
    }

    fn open(&self, start: usize, len: usize) -> Result<()> {
        let users = self.users.lock();
        let grants: Vec<Grant> = users.iter().copied().map(Grant::to).collect();
        self.call(Call::SetAccess, |api| unsafe {
            api.cuMemSetAccess(start, len, grants.as_ptr(), grants.len())
        })
    }

    fn unmap(&self, address: usize, size: usize) -> Result<()> {
        self.call(Call::UnmapPage, |api| unsafe { api.cuMemUnmap(address, size) })
    }

    fn allocate_segment(&self, len: usize, kind: Segment) -> Result<usize> {
        const PORTABLE: u32 = 1;
        const WRITE_COMBINED: u32 = 4;
        if kind == Segment::Huge {
            return self.register_huge_pages(len);
        }
        let flags =
            if kind == Segment::WriteCombined { PORTABLE | WRITE_COMBINED } else { PORTABLE };
        let mut start = 0;
        self.call(Call::AllocateSegment, |api| unsafe {
            if self.is_host() {
                api.cuMemHostAlloc(&mut start, len, flags)
            } else {
                api.cuMemAlloc_v2(&mut start, len)
            }
        })?;
        self.ranges.lock().insert(start, len);
        Ok(start)
    }

    fn free_segment(&self, start: usize, _: usize, kind: Segment) -> Result<()> {
        self.ranges.lock().remove(&start);
        if self.device.context.was_reset() {
            return Ok(());
        }
        if kind == Segment::Huge {
            self.call(Call::FreeSegment, |api| unsafe { api.cuMemHostUnregister(start) })?;
            self.registered.lock().retain(|pages| pages.start != start);
            return Ok(());
        }
        self.call(Call::FreeSegment, |api| unsafe {
            if self.is_host() { api.cuMemFreeHost(start) } else { api.cuMemFree_v2(start) }
        })
    }

    fn add_peer(&self, peer: &dyn Driver, paged: bool) -> Result<()> {
        let peer = &Device::of(peer)?.context;
        let (api, id, _entered) = (self.device.api, peer.device, peer.enter()?);
        self.device.meet(peer.handle, || peer.clone())?;
        if id == self.properties.location.id {
            return Ok(());
        }
        if !paged {
            return match unsafe { api.cuCtxEnablePeerAccess(self.device.context.handle, 0) } {
                Err(Error::Driver { code: code::PEER_ACCESS_ALREADY_ENABLED, .. }) => Ok(()),
                outcome => outcome,
            };
        }
        // A user that cannot be granted access would make every later mapping fail.
        if !api.can_be_peers(id, self.properties.location.id)? {
            return Err(Error::Unsupported("the devices cannot be peers"));
        }
        let (mut users, user) = (self.users.lock(), Location { kind: Location::DEVICE, id });
        if !users.contains(&user) {
            users.push(user);
        }
        Ok(())
    }

    fn remove_peer(&self, peer: &dyn Driver) {
        let Ok(Device { context, .. }) = Device::of(peer) else { return };
        let is_own = context.device == self.properties.location.id;
        self.users.lock().retain(|user| is_own || user.id != context.device);
    }
}
