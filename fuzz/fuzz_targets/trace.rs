//! Any bytes are a trace whose events pair up, or get an error that can be printed.
#![no_main]

#[allow(dead_code, unused_imports)]
#[path = "../../src/bin/stratapool/trace/mod.rs"]
mod trace;

use std::collections::BTreeMap;
use std::io::Read;

use trace::Event;

fn check(input: impl Read) {
    let (mut live, mut most) = (BTreeMap::new(), 0);
    let outcome = trace::read::<trace::Error>(input, |event| {
        match event {
            Event::Allocate { allocation, .. } => {
                assert!(allocation.slot <= most && allocation.stream < trace::MAX_STREAMS);
                assert_eq!(live.insert(allocation.slot, allocation), None);
                most = live.len().max(most);
            }
            Event::Free { allocation, stream } => {
                assert!(stream < trace::MAX_STREAMS);
                assert_eq!(live.remove(&allocation.slot), Some(allocation));
            }
        }
        Ok(())
    });
    if let Err(error) = outcome {
        assert!(!error.to_string().is_empty());
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(bytes);
    // Random bytes seldom get past the header.
    check(b"Action,Pointer,Size,Stream,Residency,Tag\n".chain(bytes));
});
