//! Reads one list of `device_traces`: what a device's allocator did, oldest first.

use super::super::error::{Error, excerpt};
use super::super::fault::Fault;
use super::graph::{Fields, Graph, Id};
use super::segments::Block;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Alloc,
    /// The program gave the block up.
    FreeRequested,
    /// The last stream that used it has finished with it too.
    FreeCompleted,
    OutOfMemory,
    Reserve,
    Release,
}

#[derive(Clone, Copy)]
pub struct Step {
    pub verb: Verb,
    /// The stack of a free may be its own, and not the allocation's.
    pub block: Block,
    pub micros: Option<u64>,
}

#[derive(Default)]
pub struct History {
    pub steps: Vec<Step>,
    /// Those that are not steps count too.
    pub entries: usize,
    /// The first action that is not known.
    pub unknown_action: Option<String>,
    /// It was made from a profile, which sees tensors and not the allocator.
    pub is_from_profiler: bool,
}

impl History {
    pub fn read(graph: &Graph, device: usize, list: Id) -> Result<Self, Error> {
        let locate = |index: &str, fault: Fault| {
            Error::within(format!("device_traces[{device}]{index}"), fault.into())
        };
        let mut history = Self::default();
        for (index, &entry) in graph.list(list).map_err(|it| locate("", it))?.iter().enumerate() {
            (graph.fields(entry).and_then(|entry| history.add(entry)))
                .map_err(|fault| locate(&format!("[{index}]"), fault))?;
        }
        Ok(history)
    }

    pub fn has(&self, verb: Verb) -> bool {
        self.steps.iter().any(|step| step.verb == verb)
    }

    /// Whether the program asked for or gave up anything.
    pub fn has_requests(&self) -> bool {
        self.steps.iter().any(|step| !matches!(step.verb, Verb::Reserve | Verb::Release))
    }

    /// What was reserved before the first step and after each, counted back from the end. The
    /// oldest entries may have been overwritten, so it cannot be counted up from nothing.
    pub fn reserved(&self, at_end: u64) -> Vec<u64> {
        let mut levels = vec![at_end; self.steps.len() + 1];
        for (index, step) in self.steps.iter().enumerate().rev() {
            let after = levels[index + 1];
            levels[index] = match step.verb {
                Verb::Reserve => after.saturating_sub(step.block.size),
                Verb::Release => after.saturating_add(step.block.size),
                _ => after,
            };
        }
        levels
    }

    fn add(&mut self, entry: Fields<'_>) -> Result<(), Fault> {
        self.entries += 1;
        let verb = match entry.required("action", Fields::text)? {
            "alloc" => Verb::Alloc,
            "free_requested" => Verb::FreeRequested,
            "free_completed" | "free" => Verb::FreeCompleted,
            "oom" => Verb::OutOfMemory,
            "segment_alloc" | "segment_map" => Verb::Reserve,
            "segment_free" | "segment_unmap" => Verb::Release,
            "snapshot" | "annotate" => return Ok(()),
            unknown => {
                self.unknown_action.get_or_insert_with(|| excerpt(unknown.as_bytes()));
                return Ok(());
            }
        };
        let block = Block {
            address: match verb {
                Verb::OutOfMemory | Verb::Reserve | Verb::Release => 0,
                _ => entry.required("addr", Fields::handle)?,
            },
            size: entry.required("size", Fields::unsigned)?,
            stream: entry.handle("stream")?.unwrap_or(0),
            frames: entry.get("frames"),
        };
        self.is_from_profiler |= entry.get("category").is_some() && entry.get("time_us").is_none();
        // A time only labels an event, so a bad one does not make the snapshot unreadable.
        self.steps.push(Step { verb, block, micros: entry.unsigned("time_us").unwrap_or(None) });
        Ok(())
    }
}
