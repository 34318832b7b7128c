//! The simulated driver's own rules, and the tests of the library that steer it.
//!
//! `scripts/test-on-sim-driver` runs them, with the driver on the search path.

mod calls;
mod captures;
mod contexts;
mod drop_in;
mod loading;
mod memory;
mod streams;

mod readme {
    include!(concat!(env!("OUT_DIR"), "/readme.rs"));

    #[test]
    #[ignore = "needs sim-driver"]
    fn the_first_example_runs() {
        let _turn = crate::calls::take_turn();
        main().unwrap();
    }
}
