//! The options that `replay` and `report` share.

use std::path::PathBuf;

use stratapool::{Builder, HeapMode, Pool, Sim};

#[derive(clap::Args)]
pub struct TraceOptions {
    /// An allocation log in RMM's format or a PyTorch memory snapshot, plain or gzipped, or - for
    /// standard input
    #[arg(value_name = "TRACE")]
    pub path: PathBuf,
    /// Which GPU of a snapshot to read [default: one that ran out of memory, or else the one that
    /// reserved the most]
    #[arg(long, value_name = "N")]
    pub device: Option<usize>,
}

#[derive(clap::Args)]
pub struct PoolOptions {
    /// The most device memory, and the most pinned memory, to reserve: bytes, or 12GiB and the like
    #[arg(long, value_name = "SIZE", value_parser = stratapool::parse_size)]
    #[arg(allow_negative_numbers = true)]
    limit: Option<usize>,
    /// How the pool gets device and pinned memory from the driver
    #[arg(long, value_name = "MODE", value_enum, default_value_t, ignore_case = true)]
    heap_mode: Mode,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Mode {
    /// pages where the driver can map them, and otherwise segments
    #[default]
    Auto,
    /// Pages mapped into one address range
    Pages,
    /// Fixed segments, as from cuMemAlloc
    Segments,
}

impl PoolOptions {
    pub fn builder(&self) -> Builder {
        let builder = Pool::builder().heap_mode(match self.heap_mode {
            Mode::Auto => HeapMode::Auto,
            Mode::Pages => HeapMode::Pages,
            Mode::Segments => HeapMode::Segments,
        });
        match self.limit {
            Some(limit) => builder.device_limit(limit).pinned_limit(limit),
            None => builder,
        }
    }

    /// A simulated GPU has room for the limit, so that a trace from a larger one can be replayed.
    pub fn sim(&self, usual_bytes: usize) -> Sim {
        Sim::with_memory(self.limit.unwrap_or(0).max(usual_bytes))
    }
}
