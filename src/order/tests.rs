//! What no program on `Sim` can reach: the uses that cudarc announces, and the insides of timelines.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::stream::Stream;
use super::*;
use crate::backend::sealed::Backend as _;
use crate::backend::sim::{Sim, SimStream};
use crate::backend::{Backend, Call, Capture, Driver, Fence, RawStream};
use crate::error::Result;
use crate::thread::ThreadId;

type Handle = Arc<SimStream>;

const OFFERED: Tracking = Tracking::Offered(<dyn Driver>::event);

/// The uses of a block that has no home.
struct Block {
    sim: Sim,
    driver: Arc<dyn Driver>,
    uses: Uses,
}

impl Block {
    fn new() -> (Self, [Handle; 2]) {
        let sim = Sim::new();
        let streams = [(); 2].map(|()| sim.new_stream());
        (Self { driver: sim.driver(), sim, uses: Uses::new(CLEAN) }, streams)
    }

    fn raw(&self, stream: &Handle) -> RawStream {
        self.driver.identify(&**stream).unwrap()
    }

    fn fence(&self, stream: &Handle) -> Fence {
        let fence = self.driver.event(self.driver.context(), false).unwrap();
        fence.record(self.raw(stream)).unwrap();
        fence
    }

    fn begin(&self, stream: &Handle, intent: Intent, tracking: Tracking) -> Result<Option<Fence>> {
        self.uses.begin(
            &self.driver,
            None,
            Use { stream: self.raw(stream), intent, part: Part::WHOLE, tracking },
        )
    }

    /// Does what cudarc does for a launch.
    fn launch(&self, stream: &Handle, intent: Intent, tracking: Tracking) {
        if let Some(fence) = self.begin(stream, intent, tracking).unwrap() {
            fence.record(self.raw(stream)).unwrap();
        }
    }

    /// Frees the block, and returns how many things it must still wait for.
    fn free(&self) -> usize {
        let waits = Uses::waits_at_free(Some(&self.uses), None);
        waits.into_iter().filter_map(|wait| wait.poll(Need::AvoidGrowth)).count()
    }

    fn home(&self, stream: &Handle) -> Home {
        let graph = match self.driver.capture(self.raw(stream)).unwrap() {
            Capture::On(graph) => Some(graph),
            _ => None,
        };
        Home::new(Timelines::default().of(&self.driver, stream).unwrap(), graph, None)
    }
}

#[test]
fn offered_uses_of_one_kind_share_an_event_that_the_pool_records_once() {
    for intent in [Intent::Read, Intent::Write, Intent::Exclusive] {
        let (block, [a, _]) = Block::new();
        (0..5).for_each(|_| drop(block.begin(&a, intent, OFFERED).unwrap()));
        let counts = [Call::CreateEvent, Call::RecordEvent].map(|c| block.sim.calls().count(c));
        assert_eq!(counts, [1, 1]);
    }
}

#[test]
fn an_offered_write_that_is_never_queued_stands_for_the_uses_that_it_replaced() {
    for wrote_before in [false, true] {
        let (block, [a, b]) = Block::new();
        if wrote_before {
            block.launch(&a, Intent::Exclusive, OFFERED);
        }
        let _hold = b.hold().unwrap();
        block.launch(&b, Intent::Read, OFFERED);
        block.begin(&a, Intent::Exclusive, OFFERED).unwrap();
        assert_eq!(block.free(), 1);
    }
}

#[test]
fn a_shared_write_records_no_more_for_having_company() {
    let (block, [a, b]) = Block::new();
    block.launch(&a, Intent::Write, OFFERED);
    block.launch(&b, Intent::Read, OFFERED);
    let before = block.sim.calls().count(Call::RecordEvent);
    block.begin(&a, Intent::Write, OFFERED).unwrap();
    assert_eq!(block.sim.calls().count(Call::RecordEvent), before);
}

#[test]
fn a_launch_waits_for_a_write_unless_cudarc_would_leave_that_to_the_program() {
    // Rows are the write's tracking, and columns the launch's: offered, lazy, untracked, none.
    let table = [[true, true, true, true], [true, true, true, false], [false, true, false, false]];
    let kinds =
        |stream| [OFFERED, Tracking::Lazy(stream), Tracking::Untracked(stream), Tracking::None];
    let (mut block, [a, b]) = Block::new();
    for (earlier, row) in kinds(&a).into_iter().zip(table) {
        let waits = kinds(&b).map(|later| {
            block.uses = Uses::new(CLEAN);
            block.launch(&a, Intent::Write, earlier);
            let before = block.sim.calls().count(Call::WaitOnStream);
            block.launch(&b, Intent::Read, later);
            block.sim.calls().count(Call::WaitOnStream) > before
        });
        assert_eq!(waits, row);
    }
}

#[test]
fn an_untracked_launch_that_a_capture_keeps_from_being_fenced_is_left_to_the_program() {
    let (block, [a, b]) = Block::new();
    block.launch(&a, Intent::Write, Tracking::Untracked(&a));
    a.begin_capture().unwrap();
    assert!(block.begin(&b, Intent::Read, Tracking::Lazy(&b)).is_ok());
}

#[test]
fn a_copy_that_reports_late_does_not_replace_a_later_one() {
    let (block, [a, _]) = Block::new();
    let copy = Use {
        stream: block.raw(&a),
        intent: Intent::Read,
        part: Part::WHOLE,
        tracking: Tracking::Promised,
    };
    let destination = Destination::of(&*block.driver, copy.stream).unwrap().unwrap();
    let queue = || (block.uses.prepare(None, &copy, &destination).unwrap(), block.fence(&a));
    let report = |(replaced, fence): (Option<SlotNumber>, Fence)| {
        block.uses.finish(None, &copy, None, replaced, fence.into());
    };
    let early = queue();
    let _hold = a.hold().unwrap();
    (0..3).for_each(|_| report(queue()));
    report(early);
    assert_eq!(block.free(), 1);
}

#[test]
fn a_block_with_a_thousand_parts_in_use_waits_for_a_few_fences() {
    let (block, [a, _]) = Block::new();
    let _hold = a.hold().unwrap();
    for at in 0..1000 {
        let (intent, part) = (Intent::Write, Part::new(2 * at, 1));
        let write = Use { stream: block.raw(&a), intent, part, tracking: Tracking::Lazy(&a) };
        block.uses.begin(&block.driver, None, write).unwrap();
    }
    assert_eq!(block.free(), 8);
}

#[test]
fn running_threads_keep_their_own_uses_and_those_that_have_exited_share_some() {
    let (block, _) = Block::new();
    let own = block.sim.per_thread_stream();
    let all_running = std::sync::Barrier::new(300);
    let read = |stay: bool| {
        block.launch(&own, Intent::Read, OFFERED);
        stay.then(|| all_running.wait());
    };
    std::thread::scope(|scope| (0..300).for_each(|_| _ = scope.spawn(|| read(true))));
    assert_eq!(Uses::waits_at_free(Some(&block.uses), None).len(), 300);
    std::thread::scope(|scope| (0..600).for_each(|_| scope.spawn(|| read(false)).join().unwrap()));
    assert!(Uses::waits_at_free(Some(&block.uses), None).len() < 300);
}

#[test]
fn a_block_remembers_a_graph_once_however_often_that_uses_it() {
    let (block, [a, _]) = Block::new();
    a.begin_capture().unwrap();
    (0..5).for_each(|_| block.launch(&a, Intent::Read, Tracking::Lazy(&a)));
    assert_eq!(block.free(), 1);
}

#[test]
fn a_stamp_is_covered_by_the_earliest_fence_after_it() {
    let (block, [a, _]) = Block::new();
    let timeline = block.home(&a).timeline;
    let cover = |stamp| match timeline.cover(stamp, Need::Order).unwrap() {
        Cover::Fence(fence) => fence,
        _ => panic!("no fence for {stamp}"),
    };
    let frees = [(); 3].map(|()| {
        let (hold, stamp) = (a.hold().unwrap(), timeline.stamp_free(1));
        (hold, stamp, cover(stamp))
    });
    for (hold, stamp, fence) in frees {
        assert!(Arc::ptr_eq(&cover(stamp), &fence));
        assert_eq!(timeline.poll(), Ok(stamp - 1));
        drop(hold);
        assert_eq!(timeline.poll(), Ok(stamp));
    }
    assert_eq!(block.sim.calls().count(Call::RecordEvent), 3);
}

#[test]
fn a_free_in_a_later_capture_is_not_left_to_the_blocks_own_graph() {
    let (block, [a, _]) = Block::new();
    a.begin_capture().unwrap();
    let home = block.home(&a.borrowed());
    assert_eq!(home.stamp_free(1, CLEAN), GRAPH_ONLY);
    a.end_capture().unwrap();
    a.begin_capture().unwrap();
    assert!(home.stamp_free(1, CLEAN) > home.timeline.passed());
}

#[test]
fn a_stuck_stream_shares_its_queue_with_no_other_wait() {
    let (block, [a, b]) = Block::new();
    let mut queues = vec![Wait::Forever.queue()];
    for stream in [&a, &b] {
        queues.push(Wait::Fence(block.raw(stream), block.fence(stream).into()).queue());
        queues.push(Wait::Stream(Stream::hold(&block.driver, stream).unwrap()).queue());
    }
    let milestone = Milestone::from(block.fence(&a));
    for (context, thread) in [0x5000, 0x6000].into_iter().flat_map(|c| [(c, 1), (c, 2)]) {
        let stream = RawStream {
            context,
            handle: RawStream::PER_THREAD,
            thread: ThreadId::from_bits(thread),
        };
        queues.push(Wait::Fence(stream, milestone.clone()).queue());
    }
    assert_eq!(BTreeSet::from_iter(&queues).len(), queues.len());
}
