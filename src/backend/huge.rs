//! Host memory that is quick to pin: huge pages, faulted in by several threads on a chosen NUMA node.

use std::thread;

use memmap2::{MmapMut, MmapOptions};

use crate::error::{Error, Result, code};

const HUGE_PAGE: usize = 2 << 20;
/// The system clears each page as it is first touched, and more threads than this only queue for that.
const MAX_THREADS: usize = 16;
/// A thread is worth starting for this much.
const SHARE: usize = 16 << 20;

/// Resident memory, which goes back to the system on drop.
pub(super) struct HugePages {
    pub start: usize,
    _mapping: MmapMut,
}

impl HugePages {
    /// Huge pages and the node are advice. Where the system takes neither, this is merely slower.
    pub(super) fn new(len: usize, node: Option<usize>) -> Result<Self> {
        let mapping = MmapOptions::new().len(len + HUGE_PAGE).map_anon();
        let mut mapping =
            mapping.map_err(|_| Error::Driver { call: "mmap", code: code::OUT_OF_MEMORY })?;
        advise(&mapping, node);
        let base = mapping.as_mut_ptr().expose_provenance();
        let start = base.next_multiple_of(HUGE_PAGE);
        fault_in(&mut mapping[start - base..][..len]);
        Ok(Self { start, _mapping: mapping })
    }
}

#[cfg(target_os = "linux")]
fn advise(mapping: &MmapMut, node: Option<usize>) {
    use libc::{c_long, c_ulong};

    _ = mapping.advise(memmap2::Advice::HugePage);
    // A fork would have to copy pinned pages, and the child may not use them anyway.
    _ = mapping.advise(memmap2::Advice::DontFork);
    let Some(node) = node else { return };
    let bits = c_ulong::BITS as usize;
    let mut nodes: Vec<c_ulong> = vec![0; node / bits + 1];
    nodes[node / bits] = 1 << (node % bits);
    // Preferred and not bound, so that a full node spills over and does not kill the process.
    let (policy, flags): (c_long, c_long) = (libc::MPOL_PREFERRED.into(), 0);
    // SAFETY: the range is the mapping's, and the kernel reads one bit less of the mask than it is told.
    unsafe {
        let (start, len, max_node) = (mapping.as_ptr(), mapping.len(), nodes.len() * bits + 1);
        libc::syscall(libc::SYS_mbind, start, len, policy, nodes.as_ptr(), max_node, flags);
    }
}

#[cfg(not(target_os = "linux"))]
fn advise(_: &MmapMut, _: Option<usize>) {}

fn fault_in(memory: &mut [u8]) {
    let touch = |part: &mut [u8]| {
        // SAFETY: the pointer comes from a reference.
        part.iter_mut()
            .step_by(4096)
            .for_each(|byte| unsafe { (&raw mut *byte).write_volatile(0) });
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let share = memory.len().div_ceil(threads).next_multiple_of(HUGE_PAGE).max(SHARE);
    thread::scope(|scope| {
        let mut parts = memory.chunks_mut(share);
        let own = parts.next();
        // If a thread cannot start, the driver faults its part in when it pins it.
        parts.for_each(|part| _ = thread::Builder::new().spawn_scoped(scope, move || touch(part)));
        own.into_iter().for_each(touch);
    });
}

#[cfg(all(test, target_os = "linux", not(miri), not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn every_page_is_resident_and_the_start_is_aligned() {
        let len = 2 * SHARE + HUGE_PAGE;
        let pages = HugePages::new(len, None).unwrap();
        assert_eq!(pages.start % HUGE_PAGE, 0);
        // SAFETY: `sysconf` has no preconditions.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let mut resident = vec![0_u8; len / page];
        // SAFETY: the range is mapped, and there is a byte for each of its pages.
        assert_eq!(unsafe { libc::mincore(pages.start as _, len, resident.as_mut_ptr()) }, 0);
        assert!(resident.iter().all(|flags| flags & 1 == 1));
    }

    #[test]
    fn the_node_is_preferred_where_the_system_has_policies() {
        const OF_ADDRESS: libc::c_long = 2;
        let pages = HugePages::new(HUGE_PAGE, Some(0)).unwrap();
        let (mut policy, mut nodes) = (-1, [0 as libc::c_ulong; 16]);
        // SAFETY: it writes only the policy, and a mask of the stated length.
        let failed = unsafe {
            let (policy, nodes) = (&raw mut policy, nodes.as_mut_ptr());
            libc::syscall(
                libc::SYS_get_mempolicy,
                policy,
                nodes,
                1024_usize,
                pages.start,
                OF_ADDRESS,
            )
        };
        // Containers often forbid these calls.
        assert!(failed != 0 || (policy, nodes[0]) == (libc::MPOL_PREFERRED, 1));
    }

    #[test]
    fn a_node_that_does_not_exist_is_no_error() {
        assert!(HugePages::new(HUGE_PAGE, Some(900)).is_ok());
    }
}
