//! Programs for the whole pool, run by the model test's interpreter.
#![no_main]

#[path = "../../tests/model/interpreter/mod.rs"]
mod interpreter;

use interpreter::ops;
use stratapool::HeapMode;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&[mode, setup @ ..], rest)) = bytes.split_first_chunk::<4>() else { return };
    let mode = if mode < 192 { HeapMode::Pages } else { HeapMode::Segments };
    let steps: Vec<_> = rest.as_chunks().0.iter().copied().map(ops::step).collect();
    interpreter::run(ops::setup(setup, mode), &steps);
});
