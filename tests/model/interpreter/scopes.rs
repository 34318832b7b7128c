//! Workers' scopes, each with an inner one.

use stratapool::prelude::*;

use super::blocks::pattern;
use super::ops::Memory;
use super::streams::Stream;
use super::witness::{Tenant, Touch};
use super::world::World;

impl World {
    pub fn cpu_scope(&mut self, lens: [usize; 3], align: usize) -> Option<()> {
        let stream = self.streams[0].clone();
        let mut worker = self.cpu_worker.take().unwrap_or_else(|| self.pools[0].cpu_worker("cpu"));
        let (before, memory) = (self.live.len(), Memory::Pageable);
        worker.scope(|outer| {
            let first = self.stamped(Some(outer), memory, &stream, lens[0], align).unwrap();
            outer.scope(|inner| self.stamped(Some(inner), memory, &stream, lens[1], 8).map(drop));
            self.live.pop();
            let last = self.stamped(Some(outer), memory, &stream, lens[2], 1).unwrap();
            self.audit();
            for (block, tenant) in [first, last] {
                self.expect_on_host(&block, tenant, pattern(tenant.number));
            }
        });
        self.live.truncate(before);
        self.cpu_worker = Some(worker);
        Some(())
    }

    pub fn gpu_scope(&mut self, slot: usize, lens: [usize; 3], align: usize) -> Option<()> {
        let stream = self.stream(slot)?;
        let staging = if stream.device == 0 { Memory::Pinned } else { Memory::Device };
        let before = self.live.len();
        self.pools[stream.device].gpu_worker("gpu", &stream.arc).scope(|outer| {
            let first = self.scratch(outer, Memory::Device, &stream, lens[0], align);
            let kept = self.live.len();
            outer.scope(|inner| {
                self.scratch(inner, Memory::Device, &stream, lens[1], 256);
                self.scratch(inner, staging, &stream, lens[2], align);
                self.audit();
            });
            self.live.truncate(kept);
            self.scratch(outer, staging, &stream, lens[2], 256);
            if let Some(first) = first {
                self.launch(&stream, first, Touch::Expect(pattern(first.number)));
            }
        });
        self.live.truncate(before);
        Some(())
    }

    /// A piece that the stream reads, and that is dropped long before its scope ends.
    fn scratch(
        &mut self,
        scope: &dyn Allocator,
        memory: Memory,
        stream: &Stream,
        len: usize,
        align: usize,
    ) -> Option<Tenant> {
        let (block, tenant) = self.stamped(Some(scope), memory, stream, len, align)?;
        self.launch(stream, tenant, Touch::Expect(pattern(tenant.number)));
        if memory == Memory::Pinned {
            self.excuse(block.record_stream(&stream.arc));
            self.shared.push(tenant);
        }
        Some(tenant)
    }
}
