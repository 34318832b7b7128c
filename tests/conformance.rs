//! What every `Allocator` promises, checked on each of them, on both backends and in both heap modes.

mod common;

use common::*;
use stratapool::prelude::*;
use stratapool::{Owner, Usage};

/// An allocator, one kind of access that it serves, and the pool behind it.
struct Subject<'t, 'a, R: Rig> {
    rig: &'t R,
    pool: &'t Pool<R::Backend>,
    stream: &'t Stream<R>,
    allocator: &'t dyn Allocator<'a>,
    access: Access<'t>,
    worker: Option<&'t str>,
}

impl<'a, R: Rig> Subject<'_, 'a, R> {
    fn request(&self, size: usize) -> Request<'_> {
        Request::new(size, self.access)
    }

    fn residency(&self) -> Residency {
        match self.access {
            Access::Cpu => Residency::Pageable,
            Access::Transfer => Residency::Pinned,
            _ => Residency::Device { ordinal: 0 },
        }
    }

    fn usage(&self) -> Usage {
        let stats = self.pool.stats();
        match self.access {
            Access::Cpu => stats.pageable,
            Access::Transfer => stats.pinned,
            _ => stats.device,
        }
    }

    fn write(&self, block: &Block, seed: u32) {
        let words = block.len() / 4;
        match block.host_ptr() {
            // SAFETY: the block is ours, and has room for the words.
            Some(start) => unsafe {
                start.as_ptr().copy_from(stamped(words, seed).as_ptr().cast(), 4 * words)
            },
            None => self.rig.stamp(self.stream, block.address(), words, seed),
        }
    }

    fn read(&self, block: &Block) -> Vec<u32> {
        let words = block.len() / 4;
        if let Some(start) = block.host_ptr() {
            // SAFETY: `write` has filled the block.
            return bytemuck::pod_collect_to_vec(unsafe {
                std::slice::from_raw_parts(start.as_ptr(), 4 * words)
            });
        }
        let copy = self.pool.device(self.stream).zeros::<u32>(words).unwrap();
        self.rig.blend(self.stream, copy.address(), block.address(), words, 0);
        copy.to_vec().unwrap()
    }

    fn conforms(&self) {
        self.an_empty_block_reserves_nothing();
        self.bad_requests_get_typed_errors();
        self.blocks_are_aligned_and_keep_their_bytes();
        self.a_block_knows_itself_and_is_counted();
        self.rig.audit(self.pool);
    }

    fn an_empty_block_reserves_nothing(&self) {
        for align in [1, 256, 2 * MIB] {
            let block = self.allocator.allocate(self.request(0).align(align)).unwrap();
            assert!(block.is_empty() && block.address().is_multiple_of(align as u64));
            assert_eq!(block.residency(), self.residency());
            assert_eq!((block.allocation().reserved_bytes, self.usage().reserved_bytes), (0, 0));
        }
    }

    fn bad_requests_get_typed_errors(&self) {
        let refusal = |request| self.allocator.allocate(request).unwrap_err();
        for (size, align) in [(8, 0), (8, 3), (0, 768), (8, 4 * MIB), (8, usize::MAX)] {
            assert_eq!(refusal(self.request(size).align(align)), Error::BadAlignment(align));
        }
        for size in [usize::MAX, usize::MAX - 255, isize::MAX as usize + 1] {
            assert!(matches!(refusal(self.request(size)), Error::LengthOverflow { .. }));
        }
        for size in [1 << 50, isize::MAX as usize] {
            let Error::OutOfMemory(figures) = refusal(self.request(size)) else {
                panic!("{size} B")
            };
            assert_eq!((figures.residency, figures.requested_bytes), (self.residency(), size));
            assert!(!figures.at_limit);
        }
        assert_eq!(self.usage().reserved_bytes, 0);
    }

    fn blocks_are_aligned_and_keep_their_bytes(&self) {
        let mut random = fastrand::Rng::with_seed(7);
        let mut blocks = Vec::new();
        for seed in 0..120 {
            let size = 4 + random.usize(..1 << (3 + seed % 20));
            let align = 1 << random.u32(2..=21).min(random.u32(2..=21));
            let block = self.allocator.allocate(self.request(size).align(align)).unwrap();
            assert_eq!((block.len(), block.address() % align as u64), (size, 0));
            self.write(&block, seed << 24);
            blocks.push((block, seed << 24));
            if random.bool() {
                blocks.swap_remove(random.usize(..blocks.len()));
            }
        }
        for (block, seed) in &blocks {
            assert!(
                self.read(block) == stamped(block.len() / 4, *seed),
                "{block:?} was overwritten"
            );
        }
    }

    fn a_block_knows_itself_and_is_counted(&self) {
        let before = self.usage();
        let block = self.allocator.allocate(self.request(1000).tag("probe")).unwrap();
        let after = self.usage();
        assert_eq!(after.live_bytes - before.live_bytes, 1000);
        assert_eq!(after.total_requested_bytes - before.total_requested_bytes, 1000);
        assert!(after.peak_live_bytes >= after.live_bytes);

        let own = block.allocation();
        assert_eq!(
            (own.address, own.requested_bytes, own.tag),
            (block.address(), 1000, Some("probe"))
        );
        assert_eq!(own.residency, self.residency());
        assert!((1000..1000 + 256).contains(&own.reserved_bytes));
        match (self.worker, self.access) {
            (Some(name), _) => assert_eq!(own.owner, Owner::Worker(name.into())),
            (None, Access::Gpu(_)) => assert!(matches!(own.owner, Owner::Stream(_))),
            (None, _) => assert_eq!(own.owner, Owner::Host),
        }
        for offset in [0, 999] {
            let found = self.pool.locate(block.address() + offset).unwrap();
            assert_eq!((&found.owner, found.residency), (&own.owner, own.residency));
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Cpu,
    Transfer,
    Gpu,
}

type Visit<'v> = dyn for<'a> Fn(&dyn Allocator<'a>) + 'v;

/// Runs the suite for each kind that the allocator `serves`, and sees that it refuses the others.
fn check<R: Rig>(
    rig: &R,
    serves: &[Kind],
    worker: Option<&str>,
    with_allocator: impl Fn(&Pool<R::Backend>, &Stream<R>, &Visit),
) {
    for kind in [Kind::Cpu, Kind::Transfer, Kind::Gpu] {
        let (pool, stream) = (&rig.pool(), &rig.stream());
        let access = match kind {
            Kind::Cpu => Access::Cpu,
            Kind::Transfer => Access::Transfer,
            Kind::Gpu => Access::gpu(stream),
        };
        let calls = pool.backend().calls();
        with_allocator(pool, stream, &|allocator| {
            if serves.contains(&kind) {
                Subject { rig, pool, stream, allocator, access, worker }.conforms();
            } else {
                assert!(matches!(
                    allocator.allocate(Request::new(8, access)),
                    Err(Error::Unsupported(_))
                ));
            }
        });
        if kind == Kind::Cpu {
            assert_eq!(pool.backend().calls(), calls, "CPU memory needs no driver");
        }

        rig.sync_all();
        let stats = pool.stats();
        let usages = [stats.pageable, stats.pinned, stats.device];
        assert!(usages.iter().all(|usage| usage.live_bytes + usage.padding_bytes == 0), "{stats}");
        assert_eq!(
            pool.trim().unwrap(),
            usages.iter().map(|usage| usage.reserved_bytes).sum::<usize>()
        );
        rig.audit(pool);
    }
}

const ALL: &[Kind] = &[Kind::Cpu, Kind::Transfer, Kind::Gpu];

fn the_pool<R: Rig>(rig: &R) {
    check(rig, ALL, None, |pool, _, visit| visit(pool));
}

fn the_host_pool<R: Rig>(rig: &R) {
    check(rig, &[Kind::Cpu], None, |pool, _, visit| visit(pool.host()));
}

fn the_pinned_pool<R: Rig>(rig: &R) {
    check(rig, &[Kind::Transfer], None, |pool, _, visit| visit(&pool.pinned()));
}

fn the_write_combined_pool<R: Rig>(rig: &R) {
    check(rig, &[Kind::Transfer], None, |pool, _, visit| visit(&pool.pinned().write_combined()));
}

fn the_device_pool<R: Rig>(rig: &R) {
    check(rig, &[Kind::Gpu], None, |pool, stream, visit| visit(&pool.device(stream)));
}

fn a_cpu_scope<R: Rig>(rig: &R) {
    check(rig, &[Kind::Cpu], Some("cpu"), |pool, _, visit| {
        pool.cpu_worker("cpu").scope(|s| visit(s))
    });
}

fn an_inner_cpu_scope<R: Rig>(rig: &R) {
    check(rig, &[Kind::Cpu], Some("cpu"), |pool, _, visit| {
        pool.cpu_worker("cpu").scope(|outer| outer.scope(|inner| visit(inner)));
    });
}

fn a_gpu_scope<R: Rig>(rig: &R) {
    check(rig, ALL, Some("gpu"), |pool, stream, visit| {
        pool.gpu_worker("gpu", stream).scope(|s| visit(s))
    });
}

on_every_rig!(
    the_pool,
    the_host_pool,
    the_pinned_pool,
    the_write_combined_pool,
    the_device_pool,
    a_cpu_scope,
    an_inner_cpu_scope,
    a_gpu_scope,
);
