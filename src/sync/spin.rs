//! The lock of the fast path. `tests/loom_lock.rs` compiles this file against models of its imports.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr;

use super::bias::{self, BiasSlot};
use super::spin_wait::wait_until;
use super::{AtomicPtr, AtomicUsize, Ordering};

/// A lock is biased to a thread that has had it this many times in a row. Each time that a bias is
/// revoked, at the cost of some microseconds, the next takes twice as long to earn, up to a bound.
const STREAK: u32 = if cfg!(loom) { 1 } else { 256 };
const MAX_DOUBLINGS: u32 = 8;

/// A lock for short sections with no driver call in them. Nobody is woken, so its release is a plain
/// store.
///
/// A thread that has it to itself becomes its *owner*, and then takes it with plain stores too: it
/// notes the lock in its [`BiasSlot`], and checks that it is still the owner. Any other thread takes
/// the *latch*, revokes the bias, runs a barrier on all threads, and waits until the slot does not
/// name the lock. Either it sees the owner's note, or the owner sees the revocation.
#[derive(Default)]
#[repr(C)]
pub(crate) struct SpinLock<T> {
    /// Null, or a static slot. Written only under the latch.
    owner: AtomicPtr<BiasSlot>,
    /// 1 while it is held.
    latch: AtomicUsize,
    /// Used only under the latch.
    streak: UnsafeCell<Streak>,
    value: UnsafeCell<T>,
}

#[derive(Default)]
struct Streak {
    /// The address of the last holder's slot.
    slot: usize,
    len: u32,
    doublings: u32,
}

// SAFETY: one thread at a time has access to the value, and to the streak.
unsafe impl<T: Send> Sync for SpinLock<T> {}

pub(crate) struct SpinGuard<'a, T> {
    value: &'a UnsafeCell<T>,
    /// The latch, or the note in this thread's slot.
    hold: &'a AtomicUsize,
    not_send: PhantomData<*mut T>,
}

impl<T> SpinLock<T> {
    pub(crate) fn new(value: T) -> Self {
        let (owner, latch, streak) = Default::default();
        Self { owner, latch, streak, value: UnsafeCell::new(value) }
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> SpinGuard<'_, T> {
        self.guard(self.enter_by_bias().unwrap_or_else(|| self.enter_by_latch(None)))
    }

    /// The same, and if it has to wait it adds one to `waits`, up to `most`.
    #[inline(always)]
    pub(crate) fn lock_counting(&self, waits: &AtomicUsize, most: usize) -> SpinGuard<'_, T> {
        self.guard(self.enter_by_bias().unwrap_or_else(|| self.enter_by_latch(Some((waits, most)))))
    }

    pub(crate) fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        let latch = self.try_latch().then(|| self.guard(&self.latch))?;
        match self.revoke_bias() {
            Some(slot) if self.is_noted_in(slot) => {
                // Whoever comes next must wait for it too.
                self.owner.store(ptr::from_ref(slot).cast_mut(), Ordering::Relaxed);
                None
            }
            _ => Some(latch),
        }
    }

    #[inline(always)]
    fn guard<'a>(&'a self, hold: &'a AtomicUsize) -> SpinGuard<'a, T> {
        SpinGuard { value: &self.value, hold, not_send: PhantomData }
    }

    #[inline(always)]
    fn enter_by_bias(&self) -> Option<&AtomicUsize> {
        // A slot has room for one lock.
        let slot = bias::mine().filter(|slot| slot.inside.load(Ordering::Relaxed) == 0)?;
        slot.inside.store(ptr::from_ref(self).addr(), Ordering::Release);
        bias::light_barrier();
        if ptr::eq(self.owner.load(Ordering::Acquire), slot) {
            return Some(&slot.inside);
        }
        slot.inside.store(0, Ordering::Release);
        None
    }

    #[inline(never)]
    fn enter_by_latch(&self, count: Option<(&AtomicUsize, usize)>) -> &AtomicUsize {
        if !self.try_latch() {
            if let Some((waits, _)) =
                count.filter(|(waits, most)| waits.load(Ordering::Relaxed) < *most)
            {
                waits.fetch_add(1, Ordering::Relaxed);
            }
            wait_until(|| self.latch.load(Ordering::Relaxed) == 0 && self.try_latch());
        }
        if let Some(slot) = self.revoke_bias()
            && self.is_noted_in(slot)
        {
            wait_until(|| !self.is_noted_in(slot));
        }
        // SAFETY: the latch is held.
        let streak = unsafe { &mut *self.streak.get() };
        let mine = bias::mine().map_or(ptr::null(), ptr::from_ref);
        streak.len = if streak.slot == mine.addr() { streak.len.saturating_add(1) } else { 0 };
        streak.slot = mine.addr();
        if streak.len >= STREAK << streak.doublings && bias::has_barrier() {
            self.owner.store(mine.cast_mut(), Ordering::Relaxed);
        }
        &self.latch
    }

    fn try_latch(&self) -> bool {
        self.latch.compare_exchange(0, 1, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    /// Under the latch. Returns the slot of the owner, who may still be inside.
    fn revoke_bias(&self) -> Option<&'static BiasSlot> {
        // SAFETY: the pointer is null, or to a static.
        let slot: &BiasSlot = unsafe { self.owner.load(Ordering::Relaxed).as_ref() }?;
        if !bias::mine().is_some_and(|mine| ptr::eq(mine, slot)) {
            self.owner.store(ptr::null_mut(), Ordering::Relaxed);
            bias::barrier_on_all_threads();
            // SAFETY: the latch is held.
            let streak = unsafe { &mut *self.streak.get() };
            (streak.len, streak.doublings) = (0, (streak.doublings + 1).min(MAX_DOUBLINGS));
        }
        Some(slot)
    }

    fn is_noted_in(&self, slot: &BiasSlot) -> bool {
        slot.inside.load(Ordering::Acquire) == ptr::from_ref(self).addr()
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.hold.store(0, Ordering::Release);
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::hint::black_box;
    use std::sync::atomic::AtomicBool;
    use std::time::Duration;

    use super::*;

    fn has_slot() -> bool {
        // Unlike the pools, the tests must all get the same answer.
        static ANSWERED: std::sync::Once = std::sync::Once::new();
        ANSWERED.call_once(|| {
            bias::prepare_bias();
            let mut backoff = crate::sync::Backoff::new(Duration::from_secs(1));
            while !bias::has_barrier() && backoff.pause() {}
        });
        bias::take_bias_slot();
        bias::mine().is_some()
    }

    fn is_biased<T>(lock: &SpinLock<T>) -> bool {
        !lock.owner.load(Ordering::Relaxed).is_null()
    }

    fn earn_bias<T>(lock: &SpinLock<T>) {
        let can = has_slot();
        (0..=STREAK << MAX_DOUBLINGS).for_each(|_| drop(lock.lock()));
        assert_eq!(is_biased(lock), can);
    }

    /// Slow between its read and its write, so that a second holder would lose an update.
    fn increment(count: &SpinLock<u64>) {
        let mut count = count.lock();
        *count = (0..8).fold(*count, |value, _| black_box(value)) + 1;
    }

    #[test]
    fn no_update_is_lost_under_contention() {
        let count = SpinLock::default();
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..50_000).for_each(|_| increment(&count)));
                scope.spawn(|| has_slot().then(|| (0..50_000).for_each(|_| drop(count.lock()))));
            }
        });
        assert_eq!(*count.lock(), 400_000);
    }

    #[test]
    fn no_update_is_lost_while_a_bias_is_revoked() {
        for _ in 0..300 {
            let (count, stop) = (SpinLock::default(), AtomicBool::new(false));
            let own = std::thread::scope(|scope| {
                let owner = scope.spawn(|| {
                    has_slot();
                    let turns = (0..).take_while(|_| !stop.load(Ordering::Relaxed));
                    turns.inspect(|_| increment(&count)).count() as u64
                });
                while has_slot() && !is_biased(&count) {
                    std::thread::yield_now();
                }
                (0..20).for_each(|_| increment(&count));
                stop.store(true, Ordering::Relaxed);
                owner.join().unwrap()
            });
            assert_eq!(*count.lock(), own + 20);
        }
    }

    #[test]
    fn an_owner_keeps_everyone_out_of_each_lock_that_it_holds() {
        let (outer, inner) = (SpinLock::<()>::default(), SpinLock::<()>::default());
        earn_bias(&outer);
        earn_bias(&inner);
        let is_free = |lock: &SpinLock<()>| {
            std::thread::scope(|s| s.spawn(|| lock.try_lock().is_some()).join().unwrap())
        };

        let (outer_guard, inner_guard) = (outer.lock(), inner.lock());
        assert!(!is_free(&inner) && inner.try_lock().is_none());
        drop(inner_guard);
        assert!(is_free(&inner));
        assert!(!is_free(&outer) && !is_free(&outer) && outer.try_lock().is_none());
        drop(outer_guard);
        assert!(is_free(&outer) && !is_biased(&outer));
    }
}
