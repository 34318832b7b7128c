//! Any bytes are a log or a snapshot whose events pair up, or get an error that can be printed.
//! Either way, it makes no difference in what pieces they arrive.
#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../src/bin/stratapool/trace/mod.rs"]
mod trace;

use std::collections::BTreeMap;
use std::io::{self, Read};

use trace::{Allocation, Event, Summary};

/// A pipe that gives a few bytes at a time.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = buffer.len().min(1 + self.0.len() % 7);
        self.0.read(&mut buffer[..len])
    }
}

fn check(input: impl Read) -> Result<(Summary, Vec<(Allocation, String)>), String> {
    let (mut live, mut most, mut all) = (BTreeMap::new(), 0, Vec::new());
    let outcome = trace::read::<trace::Error>(input, |event| {
        match event {
            Event::Allocate { allocation, tag } => {
                assert!(allocation.slot <= most && allocation.stream < trace::format::MAX_STREAMS);
                assert_eq!(live.insert(allocation.slot, allocation), None);
                most = live.len().max(most);
                all.push((allocation, tag.to_owned()));
            }
            Event::Free { allocation, stream } => {
                assert!(stream < trace::format::MAX_STREAMS);
                assert_eq!(live.remove(&allocation.slot), Some(allocation));
            }
        }
        Ok(())
    });
    let summary = outcome.map_err(|error| error.to_string())?;
    assert!(all.iter().all(|(allocation, _)| allocation.stream < summary.streams));
    assert!(summary.cut_at.is_none() || !summary.warnings().is_empty());
    if let Some(snapshot) = &summary.snapshot {
        let older = all[..snapshot.older_blocks].iter().map(|(allocation, _)| allocation.size);
        assert_eq!(older.fold(0, u64::saturating_add), snapshot.older_bytes);
        assert!(!summary.warnings().concat().contains(char::is_control));
    }
    Ok((summary, all))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (whole, trickled) = (check(bytes), check(Trickle(bytes)));
    match (&whole, &trickled) {
        // Damage in gzip data is noticed up to a buffer ahead of the line that is being read.
        (Err(one), Err(other)) if bytes.starts_with(b"\x1f\x8b") => {
            assert!(!one.is_empty() && !other.is_empty());
        }
        _ => assert_eq!(whole, trickled),
    }
});
