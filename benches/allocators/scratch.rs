//! CPU scratch beside bumpalo. One operation is a scope: its allocations, and the rewind.

use std::alloc::Layout;
use std::hint::black_box;
use std::time::Duration;

use bumpalo::Bump;
use stratapool::HostPool;

use crate::Result;
use crate::sequence::{Shape, Step, checksum};
use crate::timing::{Each, Measurement, on_threads, time_passes};

/// Here a size counts `f32`s.
const LENGTHS: Shape = Shape { smallest: 4, largest: 1024, slots: 1 };

#[derive(Clone, Copy)]
pub struct Scratch {
    pub per_scope: usize,
    pub zeroed: bool,
}

impl Scratch {
    pub fn ours(self, round: Duration) -> Result<Measurement> {
        let worker = || HostPool::new().worker("bench");
        if self.zeroed {
            self.time(round, worker, |worker, steps| {
                worker.scope(|scope| keep_each(steps, |len| Ok(scope.zeros(len)?.as_mut_ptr())))
            })
        } else {
            self.time(round, worker, |worker, steps| {
                worker.scope(|scope| {
                    // SAFETY: it is never read.
                    keep_each(steps, |len| Ok(unsafe { scope.uninit(len) }?.as_mut_ptr()))
                })
            })
        }
    }

    pub fn bumpalo(self, round: Duration) -> Result<Measurement> {
        if self.zeroed {
            self.time(round, Bump::new, |bump, steps| {
                keep_each(steps, |len| Ok(bump.alloc_slice_fill_copy(len, 0.0).as_mut_ptr()))
                    .map(|()| bump.reset())
            })
        } else {
            self.time(round, Bump::new, |bump, steps| {
                let array = |len| Ok(bump.alloc_layout(Layout::array::<f32>(len)?).as_ptr().cast());
                keep_each(steps, array).map(|()| bump.reset())
            })
        }
    }

    fn time<A>(
        self,
        round: Duration,
        new_arena: impl Fn() -> A + Sync,
        scope: impl Fn(&mut A, &[Step]) -> Result<()> + Sync,
    ) -> Result<Measurement> {
        let sequences = LENGTHS.draw(1);
        let scopes: Vec<_> = sequences[0].chunks_exact(self.per_scope).collect();
        let threads = on_threads(1, |team, _| {
            let mut arena = new_arena();
            time_passes(team, round, Each(&scopes, |steps: &&[Step]| scope(&mut arena, steps)))
        })?;
        Ok(Measurement::merge(threads, checksum(&sequences)))
    }
}

/// Allocates for each step, and keeps the compiler from dropping the allocations.
#[inline(always)]
fn keep_each(steps: &[Step], allocate: impl Fn(usize) -> Result<*mut f32>) -> Result<()> {
    for step in steps {
        black_box(allocate(step.size as usize)?);
    }
    Ok(())
}
