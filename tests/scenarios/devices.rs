//! Several devices. These run on `Sim` alone, since they need more than one GPU.

use stratapool::prelude::*;
use stratapool::{Call, SimFault};

use crate::common::*;

#[test]
fn each_device_has_its_own_pool_and_limit() {
    let first = Sim::new();
    let sims = [first.clone(), first.device(1)];
    let pools = sims.clone().map(|sim| Pool::builder().device_limit(4 * MIB).build(sim).unwrap());
    let streams = sims.each_ref().map(Sim::new_stream);
    let full = [0, 1].map(|at| pools[at].device(&streams[at]).zeros::<u8>(4 * MIB).unwrap());
    assert_eq!(full[1].residency(), Residency::Device { ordinal: 1 });
    assert_eq!(
        [0, 1, 2].map(|ordinal| first.held_bytes(Residency::Device { ordinal })),
        [4 * MIB, 4 * MIB, 0]
    );

    for stranger in [&streams[1], &Sim::new().new_stream(), &sims[1].default_stream()] {
        for len in [0, 1] {
            assert_eq!(
                pools[0].device(stranger).zeros::<u8>(len).unwrap_err(),
                Error::WrongContext
            );
        }
    }
}

#[test]
fn pinned_memory_used_on_two_devices_waits_for_both() {
    for mode in [HeapMode::Pages, HeapMode::Segments] {
        let rig = Simulated::start(mode);
        let sims = [rig.sim.clone(), rig.sim.device(1)];
        let pools = sims.clone().map(|sim| rig.builder().build(sim).unwrap());
        let streams = sims.each_ref().map(Sim::new_stream);
        let mut copies = [0, 1].map(|at| pools[at].device(&streams[at]).zeros::<u8>(KIB).unwrap());
        let shared = pools[0].pinned().copy_of(&[7; KIB]).unwrap();
        [0, 1].into_iter().for_each(|at| copies[at].upload(&shared, &streams[at]).unwrap());
        std::thread::spawn(|| drop(shared)).join().unwrap();

        for (copy, pending_after) in copies.iter().zip([KIB, 0]) {
            let _next = pools[0].pinned().zeros::<u8>(KIB).unwrap();
            assert_eq!(copy.to_vec().unwrap(), [7; KIB]);
            assert_eq!(pools[0].stats().pinned.pending_bytes, pending_after);
        }
        rig.finish();
    }
}

#[test]
fn a_peer_may_use_old_new_and_moved_memory_once_allowed() {
    for mode in [HeapMode::Pages, HeapMode::Segments] {
        let rig = Simulated::start(mode);
        let (pool, peer) = (rig.build(rig.builder().device_limit(8 * MIB)), rig.sim.device(1));
        let (home, abroad) = (rig.stream(), peer.new_stream());
        let words = |len| pool.device(&home).zeros::<u32>(len).unwrap();
        let is_writable_abroad = |buffer: &DeviceBuffer<u32, Sim>| {
            rig.stamp(&abroad, buffer.on(&abroad).address().unwrap(), buffer.len(), 1);
            buffer.to_vec().unwrap() == stamped(buffer.len(), 1)
        };
        let [first, old] = [MIB / 2; 2].map(words);
        assert!(!is_writable_abroad(&old));
        assert_eq!(rig.sim.misuses().len(), 1);

        pool.allow_peer(&peer).unwrap();
        let [third, new] = [MIB / 2; 2].map(words);
        drop((first, third));
        assert!([old, new, words(MIB)].iter().all(is_writable_abroad));
        assert_eq!(rig.sim.misuses().len(), 1);
        assert_eq!(pool.allow_peer(&Sim::new()), Err(Error::WrongContext));
    }
}

#[test]
fn a_peer_may_use_the_segments_that_stand_in_when_addresses_run_out() {
    for (has_pages, is_allowed_first) in [(false, true), (true, true), (true, false)] {
        let rig = Simulated::start(HeapMode::Pages);
        let (pool, peer) = (rig.pool(), rig.sim.device(1));
        let (home, abroad) = (rig.stream(), peer.new_stream());
        let _paged = has_pages.then(|| pool.device(&home).zeros::<u8>(MIB).unwrap());
        is_allowed_first.then(|| pool.allow_peer(&peer).unwrap());
        rig.sim.intercept(|call| {
            if call == Call::ReserveAddresses { Err(SimFault::OutOfMemory) } else { Ok(()) }
        });
        let buffer = pool.partition("late").device(&home).zeros::<u32>(9).unwrap();
        assert_eq!(rig.sim.calls().count(Call::AllocateSegment), 1);
        (!is_allowed_first).then(|| pool.allow_peer(&peer).unwrap());

        rig.stamp(&abroad, buffer.on(&abroad).address().unwrap(), 9, 1);
        assert_eq!(buffer.to_vec().unwrap(), stamped(9, 1));
        assert_eq!(rig.sim.misuses(), [""; 0]);
    }
}
