//! Joins a device's history and its final blocks into one run that starts from nothing.
//!
//! A block is older than the history if the history frees it without having allocated it, or if
//! it is live at the end and the history never names its address. Those blocks come first.

use std::collections::{BTreeMap, HashMap};

use super::super::action::Action;
use super::device::Device;
use super::graph::Id;
use super::history::{Step, Verb};
use super::segments::Block;

pub struct Row {
    pub action: Action,
    pub block: Block,
    /// The stack that the snapshot's own list of blocks has for this allocation.
    pub final_frames: Option<Id>,
    /// Since the first step that has a time. They never fall.
    pub micros: Option<u64>,
    /// By PyTorch, at this moment.
    pub reserved: u64,
}

pub struct Script {
    /// In the order of their addresses, since that of their births is lost.
    pub older: Vec<Row>,
    pub recorded: Vec<Row>,
}

impl Script {
    pub fn of(Device { history, held, .. }: &Device) -> Self {
        // No allocator could use a block again before its streams had finished with it. But a
        // recording can be told to skip that action.
        let (free, awaiting_free) = match history.has(Verb::FreeCompleted) {
            false if history.has(Verb::FreeRequested) => (Verb::FreeRequested, &[][..]),
            _ => (Verb::FreeCompleted, &held.awaiting_free[..]),
        };
        let levels = history.reserved(held.reserved);
        let start = history.steps.iter().find_map(|step| step.micros);
        let mut micros = start.map(|_| 0);

        let (mut older, mut recorded) = (BTreeMap::new(), Vec::<Row>::new());
        let mut last_rows = HashMap::new();
        // With `context="alloc"` a free has its allocation's stack, and otherwise its own. Only
        // the blocks that have both in the history can show which.
        let mut frees_name_allocations = None;
        for (&Step { verb, block, micros: time }, &reserved) in history.steps.iter().zip(&levels) {
            let action = match verb {
                Verb::Alloc => Action::Allocate,
                Verb::OutOfMemory => Action::Failure,
                _ if verb == free => Action::Free,
                _ => continue,
            };
            if action != Action::Failure {
                match (action, last_rows.insert(block.address, recorded.len())) {
                    (Action::Free, None) => _ = older.insert(block.address, block),
                    (Action::Free, Some(row)) => {
                        *frees_name_allocations.get_or_insert(true) &=
                            recorded[row].block.frames == block.frames;
                    }
                    _ => {}
                }
            }
            micros = micros.max(time.zip(start).map(|(time, start)| time.saturating_sub(start)));
            recorded.push(Row { action, block, final_frames: None, micros, reserved });
        }
        if frees_name_allocations != Some(true) {
            older.values_mut().for_each(|block| block.frames = None);
        }
        for &block in held.allocated.iter().chain(awaiting_free) {
            match last_rows.get(&block.address) {
                Some(&row) => recorded[row].final_frames = block.frames,
                None => _ = older.insert(block.address, block),
            }
        }

        let (action, micros, reserved) = (Action::Allocate, start.map(|_| 0), levels[0]);
        let row = |block| Row { action, block, final_frames: None, micros, reserved };
        Self { older: older.into_values().map(row).collect(), recorded }
    }
}
