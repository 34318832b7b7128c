//! What a program can do to a pool. Any bytes decode to a valid program, so that proptest and the
//! fuzzer share one generator, and smaller bytes to a simpler one, so that failures shrink.

use stratapool::{HeapMode, SimFault};

pub const PAGE: usize = 2 << 20;
pub const THREADS: usize = 3;
pub const STREAMS: usize = 6;

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub mode: HeapMode,
    /// How much there is of each device's memory, and of pinned memory.
    pub pages: usize,
    /// Whether the machine runs out there, instead of the pools' limits.
    pub machine_is_small: bool,
    /// Whether there is no limit at all, as by default. Device pages are then the large ones.
    pub is_unlimited: bool,
    /// Whether the pools act as at a limit as soon as they hold more than was ever live.
    pub has_no_slack: bool,
    /// Whether the books are checked only at the end. To ask for them frees pending blocks.
    pub audits_late: bool,
    /// Whether a request that does not fit waits a moment, in which queued work runs.
    pub waits: bool,
    /// Whether the pools are in checked mode, which must find no damage in a correct program.
    pub checked: bool,
    /// Whether each block is a driver allocation. A drop then waits, so no stream is ever held.
    pub pass_through: bool,
    /// Whether captures begin. Each drop of a graph's block sleeps in pass-through mode.
    pub captures: bool,
    /// Whether the program asks for write-combined memory, and not for cacheable in its place.
    pub combines: bool,
    /// Whether outages happen. Like write-combined memory, they excuse some refusals.
    pub faults: bool,
}

/// A run of calls into the backend that fail.
#[derive(Clone, Copy, Debug)]
pub struct Outage {
    /// How many succeed first.
    pub after: usize,
    pub calls: usize,
    /// Whether only calls that manage memory count. Otherwise these are lost among the events.
    pub memory_only: bool,
    pub fault: SimFault,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StreamKind {
    Created,
    Default,
    PerThread,
    Borrowed,
    /// A borrowed name for the stream in the next slot.
    Alias,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Memory {
    Device,
    Pinned,
    WriteCombined,
    Pageable,
}

/// A stream is a slot. A block or a graph is a place among those that there are, modulo their number.
/// An operation that would be the program's own error at that point does nothing.
#[derive(Clone, Copy, Debug)]
pub enum Op {
    /// An untyped block, written once. The pool sees none of its work at home.
    Allocate {
        memory: Memory,
        stream: usize,
        len: usize,
        align: usize,
    },
    /// A typed buffer, whose uses the pool orders. It is not pageable.
    Buffer {
        memory: Memory,
        stream: usize,
        len: usize,
        written: bool,
    },
    Free {
        block: usize,
    },
    FreeOn {
        block: usize,
        stream: usize,
    },
    Read {
        block: usize,
        stream: usize,
    },
    Write {
        block: usize,
        stream: usize,
    },
    Zero {
        block: usize,
        stream: usize,
    },
    /// Copies a buffer into a new one, which is pinned or else at home on `home`.
    Transfer {
        block: usize,
        stream: usize,
        home: Option<usize>,
    },
    HostRead {
        block: usize,
        stream: usize,
    },
    HostWrite {
        block: usize,
        stream: usize,
    },
    /// A worker's scope, with an inner one between its two pieces. A CPU worker has no stream.
    Scope {
        stream: Option<usize>,
        lens: [usize; 3],
        align: usize,
    },
    Synchronize {
        stream: usize,
    },
    Join {
        stream: usize,
        after: usize,
    },
    Hold {
        stream: usize,
    },
    Release,
    Replace {
        stream: usize,
        kind: StreamKind,
        device: usize,
    },
    BeginCapture {
        stream: usize,
    },
    EndCapture,
    Replay {
        graph: usize,
        stream: usize,
    },
    DropGraph {
        graph: usize,
    },
    Reserve {
        memory: Memory,
        stream: usize,
        len: usize,
    },
    /// A trim sleeps while memory is held, so it does nothing then unless it is `patient`.
    Trim {
        device: usize,
        patient: bool,
    },
    TrimTo {
        memory: Memory,
        stream: usize,
        bytes: usize,
    },
    /// Changes a limit, and resets the peaks.
    Limit {
        memory: Memory,
        stream: usize,
        pages: usize,
    },
    /// It takes the place of any earlier outage.
    Fail(Outage),
    /// The acting thread exits, and a new one takes its place.
    Exit,
}

/// An operation, and the thread that does it.
pub type Step = (usize, Op);

pub fn setup([pages, flags, extras]: [u8; 3], mode: HeapMode) -> Setup {
    let (is_unlimited, audits_late, has_no_slack) =
        (pages & 3 == 3, pages & 4 != 0, pages & 24 == 24);
    let pages = [4, 2, 3, 6, 8, 12, 16, 64][usize::from(pages) / 32];
    let pass_through = extras >= 240;
    Setup {
        mode,
        pages: if is_unlimited { 1 << 16 } else { pages },
        machine_is_small: flags & 3 == 3 && !is_unlimited,
        is_unlimited,
        audits_late,
        has_no_slack,
        waits: flags >> 2 & 3 == 3,
        checked: flags >= 224,
        pass_through,
        captures: !pass_through || flags >> 4 & 7 == 5,
        combines: extras & 3 == 3,
        faults: extras >> 2 & 3 == 3,
    }
}

pub fn step(bytes: [u8; 8]) -> Step {
    let [thread, op, a, b, c, d, e, f] = bytes.map(usize::from);
    let (block, stream, len) = (a, slot(b), size(c, d));
    let align = if f < 160 { 256 } else { 1 << (f % 22) };
    let memory = match e {
        0..160 => Memory::Device,
        160..208 => Memory::Pinned,
        208..240 => Memory::WriteCombined,
        _ => Memory::Pageable,
    };
    let op = match op {
        0..50 => Op::Free { block },
        50..80 => Op::Allocate { memory, stream, len, align },
        80..110 => {
            let memory = if memory == Memory::Pageable { Memory::Pinned } else { memory };
            Op::Buffer { memory, stream, len, written: f < 192 }
        }
        110..115 => Op::FreeOn { block, stream },
        115..134 => Op::Read { block, stream },
        134..140 => Op::Fail(Outage {
            after: a / 32,
            calls: [1, 1, 1, 1, 2, 3, 8, 40][b / 32],
            memory_only: c >= 128,
            fault: if d < 128 { SimFault::OutOfMemory } else { SimFault::IllegalAddress },
        }),
        140..154 => Op::Write { block, stream },
        154..158 => Op::Zero { block, stream },
        158..176 => Op::Transfer { block, stream, home: (d < 160).then(|| slot(c)) },
        176..180 => Op::HostRead { block, stream },
        180..184 => Op::HostWrite { block, stream },
        184..194 => {
            let lens = [len, size(a, d), size(e, a)];
            Op::Scope { stream: (e % 3 != 2).then_some(stream), lens, align }
        }
        194..206 => Op::Synchronize { stream },
        206..208 => Op::TrimTo { memory, stream, bytes: len * (1 + a / 64) },
        208..210 => Op::Limit { memory, stream, pages: 1 + a / 16 },
        210..214 => Op::Join { stream, after: slot(a) },
        214..217 => Op::Hold { stream },
        217..219 => Op::Release,
        219..226 => {
            use StreamKind::*;
            let kind = [Created, Created, Default, PerThread, Borrowed, Alias][a % 6];
            Op::Replace { stream, kind, device: usize::from(c >= 208) }
        }
        226..230 => Op::BeginCapture { stream },
        230..240 => Op::EndCapture,
        240..245 => Op::Replay { graph: a, stream },
        245..249 => Op::DropGraph { graph: a },
        249..251 => Op::Reserve { memory, stream, len },
        251..254 => Op::Trim { device: usize::from(a >= 208), patient: b >= 240 },
        _ => Op::Exit,
    };
    ([0, 0, 1, 2][thread / 64], op)
}

/// Mostly the first few, so that blocks meet.
fn slot(byte: usize) -> usize {
    [0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5][byte / 16]
}

/// Sizes that repeat, sizes at the edges of grains and pages, and others.
fn size(class: usize, n: usize) -> usize {
    match class {
        0..48 => 256 << (n / 64 * 2),
        48..80 => n * n / 8,
        80..120 => n * 4099,
        120..192 => (n / 64 + 1) * PAGE / 2,
        192..216 => (n / 64 + 1) * PAGE / 2 + n % 3 - 1,
        _ => n * 24_593,
    }
}
