//! Runs a program on two pools of one simulated machine, and panics at the first broken promise.
//!
//! It needs only `stratapool` and the standard library, so that a fuzz target can include it.

mod audit;
mod blocks;
mod copies;
mod faults;
mod giving_back;
pub mod ops;
mod scopes;
mod streams;
mod witness;
mod world;

use std::panic::resume_unwind;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};

use ops::{Op, Setup, Step, THREADS};
use world::World;

/// The steps run one at a time, each on its own thread. Races are for the loom models.
pub fn run(setup: Setup, steps: &[Step]) {
    let mut actors: [Option<Actor>; THREADS] = Default::default();
    let mut world = Box::new(World::new(setup));
    world.has_threads = steps.iter().any(|&(thread, _)| thread != 0);
    // A capture on a per-thread stream can be ended only by its thread.
    let ending = (0..THREADS).map(|thread| (thread, Op::EndCapture));
    for (thread, op) in steps.iter().copied().chain(ending) {
        if thread == 0 {
            world.step(op);
            continue;
        }
        let actor = actors[thread].take().unwrap_or_else(Actor::start);
        actor.orders.send((world, op)).unwrap();
        world = match actor.results.recv() {
            Ok(world) => world,
            Err(_) => resume_unwind(actor.thread.join().unwrap_err()),
        };
        if let Op::Exit = op {
            actor.stop();
        } else {
            actors[thread] = Some(actor);
        }
    }
    // A thread that is still running may keep the small blocks that it has freed.
    actors.into_iter().flatten().for_each(Actor::stop);
    world.finish();
}

/// A thread that is handed the world for one step at a time.
struct Actor {
    orders: Sender<(Box<World>, Op)>,
    results: Receiver<Box<World>>,
    thread: JoinHandle<()>,
}

impl Actor {
    fn start() -> Self {
        let (orders, inbox) = mpsc::channel::<(Box<World>, Op)>();
        let (outbox, results) = mpsc::channel();
        let thread = thread::spawn(move || {
            for (mut world, op) in inbox {
                world.step(op);
                outbox.send(world).unwrap();
            }
        });
        Self { orders, results, thread }
    }

    fn stop(self) {
        drop(self.orders);
        self.thread.join().unwrap();
    }
}
