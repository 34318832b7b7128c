//! `kernels/basic.cu`.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytemuck::{Pod, bytes_of, bytes_of_mut, cast_slice, cast_slice_mut};
use stratapool::__sim::Work;
use stratapool::SimMemory;

use super::arguments::Arguments;

/// A shorter delay is left out. Its purpose is to open a race, and queued work is late anyway.
const SHORTEST_DELAY: Duration = Duration::from_millis(1);
/// The most words that a kernel has in hand at once.
const PIECE: u64 = 1 << 14;

pub fn spin(arguments: &mut Arguments) -> Vec<Work> {
    after_delay(arguments.take(), |_| ())
}

pub fn gate(arguments: &mut Arguments) -> Vec<Work> {
    let (flag, limit): (u64, _) = (arguments.take(), Duration::from_nanos(arguments.take()));
    vec![until(move |memory, elapsed| {
        if elapsed > limit && read::<u32>(memory, flag) == 0 {
            memory.write(flag, bytes_of(&2_u32));
        }
        read::<u32>(memory, flag) != 0
    })]
}

pub fn blend(arguments: &mut Arguments) -> Vec<Work> {
    let [to, from, len] = [(); 3].map(|()| arguments.take::<u64>());
    let [scale, offset] = [(); 2].map(|()| arguments.take::<u32>());
    after_delay(arguments.take(), move |memory| {
        for (at, count) in pieces(len) {
            let mut sums = read_words(memory, to + 4 * at, count);
            for (sum, term) in sums.iter_mut().zip(read_words(memory, from + 4 * at, count)) {
                *sum = sum.wrapping_mul(scale).wrapping_add(term).wrapping_add(offset);
            }
            memory.write(to + 4 * at, cast_slice(&sums));
        }
    })
}

pub fn stamp(arguments: &mut Arguments) -> Vec<Work> {
    let (to, len, seed): (u64, u64, u32) = (arguments.take(), arguments.take(), arguments.take());
    after_delay(0, move |memory| {
        for (at, count) in pieces(len) {
            memory.write(to + 4 * at, cast_slice(&stamped(seed, at, count)));
        }
    })
}

pub fn verify(arguments: &mut Arguments) -> Vec<Work> {
    let (from, len, seed): (u64, u64, u32) = (arguments.take(), arguments.take(), arguments.take());
    let counter: u64 = arguments.take();
    after_delay(arguments.take(), move |memory| {
        for (at, count) in pieces(len) {
            let (seen, right) =
                (read_words(memory, from + 4 * at, count), stamped(seed, at, count));
            if seen != right {
                let wrong = seen.iter().zip(&right).filter(|(seen, right)| seen != right).count();
                let total = read::<u64>(memory, counter) + wrong as u64;
                memory.write(counter, bytes_of(&total));
            }
        }
    })
}

pub(super) fn read<T: Pod>(memory: &mut SimMemory, address: u64) -> T {
    let mut value = T::zeroed();
    memory.read(address, bytes_of_mut(&mut value));
    value
}

fn read_words(memory: &mut SimMemory, address: u64, count: usize) -> Vec<u32> {
    let mut words = vec![0; count];
    memory.read(address, cast_slice_mut(&mut words));
    words
}

fn stamped(seed: u32, at: u64, count: usize) -> Vec<u32> {
    (0..count as u32).map(|i| seed.wrapping_add(at as u32).wrapping_add(i)).collect()
}

/// The first index and the length of each piece.
fn pieces(len: u64) -> impl Iterator<Item = (u64, usize)> {
    (0..len).step_by(PIECE as usize).map(move |at| (at, PIECE.min(len - at) as usize))
}

fn after_delay(
    nanoseconds: u64,
    run: impl Fn(&mut SimMemory) + Send + Sync + 'static,
) -> Vec<Work> {
    let delay = Duration::from_nanos(nanoseconds);
    let wait = (delay >= SHORTEST_DELAY).then(|| until(move |_, elapsed| elapsed >= delay));
    wait.into_iter().chain([Work::Run(Arc::new(run))]).collect()
}

/// Work that lasts until `is_over`, which is told how long ago the stream reached the work.
fn until(is_over: impl Fn(&mut SimMemory, Duration) -> bool + Send + Sync + 'static) -> Work {
    let started = Mutex::new(None);
    Work::Spin(Arc::new(move |memory| {
        let mut started = started.lock().unwrap();
        let is_over = is_over(memory, started.get_or_insert_with(Instant::now).elapsed());
        // A graph runs the same work again.
        started.take_if(|_| is_over);
        is_over
    }))
}
