//! Where large CPU scratch lies within a page.

use std::collections::BTreeSet;

use stratapool::CpuScope;
use stratapool::prelude::*;

use crate::common::*;

fn offsets(scope: &CpuScope, sizes: impl Iterator<Item = usize>) -> BTreeSet<usize> {
    sizes.map(|size| scope.zeros::<u8>(size).unwrap().as_ptr().addr() % 4096).collect()
}

#[test]
fn no_two_large_blocks_of_a_scope_lie_a_multiple_of_4_kib_apart() {
    let mut worker = HostPool::new().worker("cpu");
    // The first scope grows chunk by chunk, and the second has one chunk.
    for size in [64 * KIB, 64 * KIB, MIB, 64 * KIB + 1088] {
        let found = worker.scope(|scope| offsets(scope, [size; 64].into_iter()));
        assert_eq!(found.len(), 64, "{size}");
        assert!(found.iter().all(|offset| offset % 64 == 0), "each starts on a cache line");
    }
}

#[test]
fn inner_scopes_never_come_round_to_an_outer_blocks_offset() {
    HostPool::new().worker("cpu").scope(|outer| {
        let lasting = offsets(outer, [MIB, 128 * KIB].into_iter());
        for _ in 0..100 {
            let inner = outer.scope(|inner| offsets(inner, [64 * KIB; 3].into_iter()));
            assert!(inner.len() == 3 && inner.is_disjoint(&lasting));
        }
    });
}

#[test]
fn alignment_comes_first() {
    HostPool::new().worker("cpu").scope(|scope| {
        for (align, distinct) in [(256, 16), (1024, 4), (4096, 1), (8192, 1)] {
            let request = Request::new(64 * KIB, Access::Cpu).align(align);
            let addresses = [(); 16].map(|()| scope.allocate(request).unwrap().address());
            assert!(addresses.iter().all(|address| address % align as u64 == 0));
            assert_eq!(BTreeSet::from(addresses.map(|a| a % 4096)).len(), distinct, "{align}");
        }
    });
}
