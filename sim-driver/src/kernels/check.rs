//! `kernels/check.cu`.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use bytemuck::{bytes_of, cast_slice};
use stratapool::__sim::{self, Work};
use stratapool::SimMemory;

use super::arguments::Arguments;
use super::basic::read;

/// The layout of the mailbox: two counters, and then a ring of slots that each begin with a ticket.
const FINISHED: u64 = 0;
const POSTED: u64 = 8;
const RING: u64 = 16;
const SLOT_BYTES: u64 = 64;
const SLOTS: u64 = 1024;

pub fn inspect(arguments: &mut Arguments) -> Vec<Work> {
    let mailbox: u64 = arguments.take();
    let (job, step): ([usize; 5], usize) = (arguments.take(), arguments.take());
    vec![Work::Run(Arc::new(move |memory| {
        for finding in __sim::inspect(memory, job, step) {
            let number = count(memory, mailbox + POSTED);
            let slot = mailbox + RING + number % SLOTS * SLOT_BYTES;
            memory.write(slot + 8, cast_slice(&[&job[..], &finding].concat()));
            fence(Ordering::Release);
            memory.write(slot, bytes_of(&(number + 1)));
        }
        count(memory, mailbox + FINISHED);
    }))]
}

/// Adds one to a counter, and returns what it was.
fn count(memory: &mut SimMemory, counter: u64) -> u64 {
    let before: u64 = read(memory, counter);
    memory.write(counter, bytes_of(&(before + 1)));
    before
}
