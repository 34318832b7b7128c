//! Reads what `torch.cuda.memory._dump_snapshot` writes, as the events of one device.
//!
//! ```text
//! input, pickle, graph   bytes -> values, with nothing imported or called
//! segments, history      values -> the blocks at the end, and the steps that led there
//! device                 which GPU's to read
//! script                 blocks and steps -> rows, from an empty device
//! frame, tags            a stack -> a tag
//! ```

mod device;
mod frame;
mod graph;
mod history;
mod input;
mod pickle;
mod script;
mod segments;
mod tags;

use std::rc::Rc;

use bytesize::ByteSize;

use super::action::Action;
use super::error::Error;
use super::event::{Entry, Origin, Time};
use super::fault::Fault;
use super::format::MAX_SNAPSHOT_BYTES;
use super::ledger::Ledger;
use super::record::Record;
use super::source::Source;
use super::summary::{Snapshot, Summary};
use device::Device;
use pickle::Pickle;
use script::{Row, Script};
use tags::Tags;

/// The tag of such a block, if the snapshot has no stack for it.
const OLDER: &str = "(older than the history)";

pub(super) fn read<E: From<Error>>(
    source: Source<'_>,
    asked: Option<usize>,
    mut visit: impl FnMut(Entry<'_>, &Origin<'_>) -> Result<(), E>,
) -> Result<Summary, E> {
    let pickle = pickle::load(source, MAX_SNAPSHOT_BYTES)?;
    let mut others = Device::all(&pickle.graph, pickle.root)?;
    let device = Device::choose(&mut others, asked).map_err(|it| Error::of_file(it.into()))?;
    let Script { older, recorded } = Script::of(&device);
    let peak_reserved = device.peak_reserved();

    let mut ledger = Ledger::default();
    ledger.summary.snapshot = Some(Snapshot {
        device: device.ordinal,
        older_blocks: older.len(),
        older_bytes: older.iter().fold(0, |sum, row| row.block.size.saturating_add(sum)),
        peak_reserved,
        warnings: warnings(&pickle, &device, if asked.is_none() { &others } else { &[] }),
    });
    let mut tags = Tags::new(&pickle.graph);
    let rows = older.iter().map(|row| (row, OLDER)).chain(recorded.iter().map(|row| (row, "")));
    for ((row, untagged), number) in rows.zip(1..) {
        let tag = tag(row, &mut tags).map_err(|fault| {
            Error::within(format!("the frames of event {number}"), fault.into())
        })?;
        let record = Record {
            away: None,
            action: row.action,
            // The ledger takes 0 for null, which a snapshot has no need of.
            pointer: !row.block.address,
            size: row.block.size,
            stream: row.block.stream,
            residency: None,
            tag: tag.as_deref().unwrap_or(untagged).into(),
        };
        let origin = Origin {
            number,
            line: number,
            pointer: row.block.address,
            stream: row.block.stream,
            time: row.micros.map(Time::Micros),
            thread: None,
            reserved: peak_reserved.and(Some(row.reserved)),
        };
        ledger.enter(&record, number, &mut |entry| visit(entry, &origin))?;
    }
    Ok(ledger.summary)
}

fn tag(row: &Row, tags: &mut Tags<'_>) -> Result<Option<Rc<str>>, Fault> {
    if row.action == Action::Free {
        return Ok(None);
    }
    // With `context="state"`, only the blocks that are live at the end have stacks.
    tags.of(row.block.frames)?.map_or_else(|| tags.of(row.final_frames), |tag| Ok(Some(tag)))
}

fn warnings(pickle: &Pickle, device: &Device, passed_over: &[Device]) -> Vec<String> {
    let Device { ordinal, history, held } = device;
    let mut warnings = Vec::new();
    if !passed_over.is_empty() {
        let others = Device::names(passed_over);
        warnings.push(format!("this is device {ordinal} alone; --device can choose {others}"));
    }
    if history.entries == 1 {
        warnings.push(
            "the history has one entry, as `enabled=\"state\"` leaves it, so the figures are only \
             those of the snapshot's own moment"
                .into(),
        );
    }
    if held.private > 0 {
        warnings.push(format!(
            "{} is in private pools, as CUDA graphs have; the replay shares their freed blocks, \
             so the job may need more than it shows",
            ByteSize(held.private)
        ));
    }
    if let Some(action) = &history.unknown_action {
        warnings.push(format!(
            "the history has actions that are not known, such as `{action}`; skipped"
        ));
    }
    let host = pickle.graph.fields(pickle.root).and_then(|root| root.list("host_traces"));
    if matches!(host, Ok(Some([_, ..]))) {
        warnings.push("the history of pinned memory, in `host_traces`, is not read".into());
    }
    if pickle.has_sequel {
        warnings.push("the file goes on after the snapshot; the rest is not read".into());
    }
    warnings
}

#[cfg(test)]
mod tests {
    use std::io::{self, Read};

    use super::*;

    #[test]
    fn an_endless_pickle_ends_at_the_limit_on_memory() {
        // It remembers one value under one number for ever, so nothing that is held grows.
        let endless = b"\x80\x04]".chain(io::repeat(b'q'));
        let error = pickle::load(Source::open(endless).unwrap(), 1 << 20).err().unwrap();
        assert!(error.to_string().contains("more than the limit of 1.0 MiB of memory"), "{error}");
    }
}
