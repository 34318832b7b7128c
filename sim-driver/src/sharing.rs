//! Device memory that other processes have too.
//!
//! Each process works on a copy of its own, which it merges with a common file before and after it
//! runs work. So a process sees what another's finished work wrote, as a correct program expects.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use stratapool::__sim::{Mark, StreamName, Work, table_of};
use stratapool::SimMemory;

use crate::driver::Driver;
use crate::host::file_in_memory;
use crate::objects::Share;
use crate::status::{INVALID_VALUE, Result};
use crate::thread::LEGACY;

/// The bytes that are compared at once.
const PIECE: usize = 64 << 10;

/// The length and the device of the memory that a file stands for.
pub fn describe(file: &File) -> Result<(usize, usize)> {
    let len = file.metadata()?.len().checked_sub(1).ok_or(INVALID_VALUE)?;
    let mut ordinal = [0];
    file.read_exact_at(&mut ordinal, len)?;
    Ok((len as usize, ordinal[0].into()))
}

impl Share {
    /// Writes only the bytes that changed here, since other processes may be writing beside them.
    fn merge(&mut self, memory: &mut SimMemory, address: usize) -> std::io::Result<()> {
        table_of(memory).device = self.ordinal;
        let mut own = vec![0; PIECE];
        for (agreed, start) in self.agreed.chunks_mut(PIECE).zip((0..).step_by(PIECE)) {
            let own = &mut own[..agreed.len()];
            memory.read(address as u64 + start, own);
            let mut at = if own == agreed { own.len() } else { 0 };
            while at < own.len() {
                let changed = (at..own.len()).take_while(|&at| own[at] != agreed[at]).count();
                self.file.write_all_at(&own[at..at + changed], start + at as u64)?;
                at += changed + 1;
            }
            self.file.read_exact_at(agreed, start)?;
            if own != agreed {
                memory.write(address as u64 + start, agreed);
            }
        }
        Ok(())
    }
}

impl Driver {
    /// Shares a segment of the machine, through another process's file or else a new one.
    pub fn share(
        &mut self,
        start: usize,
        len: usize,
        ordinal: usize,
        file: Option<File>,
    ) -> Result {
        let new = || {
            let file = file_in_memory();
            file.write_all_at(&[ordinal as u8], len as u64).map(|()| file)
        };
        let file = file.map_or_else(new, Ok)?;
        self.shares.all.insert(start, Share { ordinal, file, agreed: vec![0; len] });
        self.merge_shares()
    }

    /// Only queued work reaches the machine's memory, so this runs on a stream that no context has.
    pub fn merge_shares(&mut self) -> Result {
        let shares = Arc::new(Mutex::new(std::mem::take(&mut self.shares.all)));
        let lent = shares.clone();
        let merge = Work::Run(Arc::new(move |memory| {
            for (&address, share) in lent.lock().unwrap().iter_mut() {
                share.merge(memory, address).expect("a file in memory can be read and written");
            }
        }));
        let stream = StreamName { context: usize::MAX, handle: LEGACY };
        if let Mark::At(end) = self.machine.submit(stream, Some(merge))? {
            self.machine.advance(end, true);
        }
        self.shares.all = std::mem::take(&mut shares.lock().unwrap());
        Ok(())
    }
}
