//! Template matching on a camera's frames, with a dozen pitched temporaries for each.
//!
//! ```text
//! cargo run --release --example frames
//! ```
//!
//! Capture, matching and output have a thread each. A frame's time runs from its capture to its
//! output, where its match is compared with the CPU's. Each way has a process of its own, so that
//! both meet a cold driver. It needs a GPU.

mod matcher;
mod pooled;
mod scene;
#[path = "../support/mod.rs"]
mod support;
mod usual;

use std::process::{Command, ExitCode};
use std::sync::mpsc::sync_channel;
use std::thread;
use std::time::{Duration, Instant};

use matcher::Matcher;
use scene::{HEIGHT, Match, Scene, WIDTH};
use support::{Outcome, check, milliseconds, percentile};

const FRAMES: usize = 500;
const DISTINCT_FRAMES: usize = 8;
const INTERVAL: Duration = Duration::from_millis(5);

struct Run {
    /// When the camera started.
    began: Instant,
    times: Vec<Duration>,
    memory_calls: u64,
}

fn main() -> ExitCode {
    support::main(|arguments| match arguments {
        [] => compare(),
        [way @ ("usual" | "pooled")] => run(way),
        _ => Err("usage: frames [usual | pooled]".into()),
    })
}

fn compare() -> Outcome {
    let name = support::gpu()?.context().name()?;
    println!("{FRAMES} frames of {WIDTH}x{HEIGHT}, one every {INTERVAL:?}, on {name}; times in ms");
    println!("         set-up  first frame  median  99th percentile  allocation calls");
    for way in ["usual", "pooled"] {
        if !Command::new(std::env::current_exe()?).arg(way).status()?.success() {
            return Err(format!("the {way} way failed").into());
        }
    }
    Ok(())
}

fn run(way: &str) -> Outcome {
    let cuda = support::gpu()?;
    let scene = Scene::new(DISTINCT_FRAMES);
    let matcher = Matcher::new(&cuda, scene.pattern_energy())?;
    let started = Instant::now();
    let Run { began, times, memory_calls } = match way {
        "usual" => usual::run(&scene, &matcher)?,
        _ => pooled::run(&scene, &matcher, cuda)?,
    };
    let [set_up, first, median, tail] =
        [began - started, times[0], percentile(&times, 50), percentile(&times, 99)]
            .map(milliseconds);
    let calls = memory_calls as f64 / FRAMES as f64;
    println!("{way:8} {set_up:6.1} {first:12.3} {median:7.3} {tail:16.3}  {calls} a frame");
    Ok(())
}

/// Runs the three stages, with the calling thread as the output.
fn pipeline<Captured: Send, Found: Send>(
    scene: &Scene,
    memory_calls: impl Fn() -> u64,
    mut capture: impl FnMut(&[u8]) -> Outcome<Captured> + Send,
    mut search: impl FnMut(Captured) -> Outcome<Found> + Send,
    mut output: impl FnMut(Found) -> Outcome<Match>,
) -> Outcome<Run> {
    let film = || scene.frames.iter().cycle().take(FRAMES);
    let (before, began) = (memory_calls(), Instant::now());
    // An error travels down the channels, and a stage stops when the next one has.
    let ((to_matching, captured), (to_output, found)) = (sync_channel(2), sync_channel(2));
    let times = thread::scope(|scope| {
        scope.spawn(move || {
            (1..).zip(film()).try_for_each(|(tick, (pixels, _))| {
                thread::sleep((began + tick * INTERVAL).saturating_duration_since(Instant::now()));
                to_matching.send((Instant::now(), capture(pixels))).ok()
            })
        });
        scope.spawn(move || {
            let mut frames = captured.into_iter();
            frames
                .try_for_each(|(at, frame)| to_output.send((at, frame.and_then(&mut search))).ok())
        });
        let finish = |((at, found), (_, expected)): ((Instant, Outcome<Found>), &(_, Match))| {
            check(output(found?)? == *expected, "a frame's match").map(|()| at.elapsed())
        };
        found.into_iter().zip(film()).map(finish).collect::<Outcome<_>>()
    })?;
    Ok(Run { began, times, memory_calls: memory_calls() - before })
}
