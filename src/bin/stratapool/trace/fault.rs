//! What can be wrong with a PyTorch snapshot.

use bytesize::ByteSize;

use super::format::{MAX_EXPANSION, MAX_MARKS, MAX_RECORDS, MAX_STACK, MAX_STRING_BYTES};

const ONLY_DATA: &str = "a snapshot holds only data, so this file is damaged or is something \
                         else; nothing in it was run";
const HOW_TO_RECORD: &str = "call `torch.cuda.memory._record_memory_history()` before the work, \
                             and `_dump_snapshot()` after it, while the recording is still on";

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("the snapshot is cut off here; its history cannot be read without its end")]
    CutOff,
    #[error("the snapshot is damaged: {0}")]
    Damaged(&'static str),
    #[error("the snapshot is damaged: {0:#04x} is no instruction of a binary pickle")]
    UnknownOpcode(u8),
    #[error("a pickle of protocol {0}, and only protocols 2 to 5 are read")]
    Protocol(u8),
    #[error("the pickle would import `{module}.{name}`; {ONLY_DATA}")]
    Imports { module: String, name: String },
    #[error("the pickle would run code, with the instruction {0}; {ONLY_DATA}")]
    Calls(&'static str),

    #[error("the snapshot needs more than the limit of {} of memory", ByteSize(*.0))]
    TooLarge(u64),
    #[error("the gzip data unpacks to more than the limit of {MAX_EXPANSION} times its size")]
    Expands,
    #[error(
        "the snapshot is damaged, or has a string longer than the limit of {MAX_STRING_BYTES} bytes"
    )]
    LongString,
    #[error("the pickle nests deeper than the limit of {MAX_MARKS}")]
    TooDeep,
    #[error("the pickle has more than the limit of {MAX_STACK} values outside any list or dict")]
    TallStack,
    #[error("more than the limit of {MAX_RECORDS} entries, blocks and frames")]
    TooManyRecords,
    #[error("the pickle refers to the same lists or dicts more often than the limit allows")]
    Repeats,

    #[error(
        "this pickle is not a PyTorch memory snapshot, which is a dict with `segments` and \
         `device_traces`"
    )]
    NotASnapshot,
    #[error("the snapshot is damaged: this is not {0}")]
    IsNot(&'static str),
    #[error("the snapshot is damaged: `{0}` is missing")]
    MissingField(&'static str),
    #[error("the snapshot is damaged: `{0}` is not {1}")]
    Field(&'static str, &'static str),
    #[error("the snapshot has no history of allocations on any GPU; {HOW_TO_RECORD}")]
    NoHistory,
    #[error(
        "this is a list of segments, as from `torch.cuda.memory_snapshot()`, which has no \
         history; {HOW_TO_RECORD}"
    )]
    OnlySegments,
    #[error("the snapshot has no history for device {device}, only for {others}")]
    NoSuchDevice { device: usize, others: String },
}
