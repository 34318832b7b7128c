//! Random programs against a shadow map, and what the warm paths and the books cost.
//!
//! The seed is fixed. For a longer hunt, set `PROPTEST_CASES` and `PROPTEST_RNG_SEED`.
#![cfg(not(loom))]

mod cost;
mod found;
mod interpreter;
mod moving;

use interpreter::ops;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, contextualize_config};
use stratapool::HeapMode;

fn config() -> Config {
    contextualize_config(Config {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 3000,
        ..Config::default()
    })
}

fn setup(mode: HeapMode) -> impl Strategy<Value = ops::Setup> {
    any::<[u8; 3]>().prop_map(move |bytes| ops::setup(bytes, mode))
}

fn steps() -> impl Strategy<Value = Vec<ops::Step>> {
    vec(any::<[u8; 8]>().prop_map(ops::step), 0..160)
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn any_program_is_served_rightly_from_pages(setup in setup(HeapMode::Pages), steps in steps()) {
        interpreter::run(setup, &steps);
    }

    #[test]
    fn memory_that_grows_sleeps_and_overflows_keeps_its_contents(
        setup in any::<u8>(),
        steps in vec(any::<[u8; 4]>(), 0..120),
    ) {
        moving::run(setup, &steps);
    }

    #[test]
    fn any_program_is_served_rightly_from_segments(
        setup in setup(HeapMode::Segments),
        steps in steps(),
    ) {
        interpreter::run(setup, &steps);
    }
}
