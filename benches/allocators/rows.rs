//! The list of rows, for our side and for the peers, who are given their names.

use std::fs;
use std::path::Path;

use crate::Result;
use crate::cliffs::Cliff;
use crate::cold::Phase;
use crate::replay::Trace;
use crate::scratch::Scratch;
use crate::sequence::{CHURN, PAIR, Shape, WIDE};
use crate::workloads::Streams;

pub struct Row {
    pub name: String,
    pub workload: Workload,
}

pub enum Workload {
    /// With its number of threads.
    Device(Pattern, usize),
    Pinned(Pattern, usize),
    Replay(Trace),
    /// With a limit, if there is one.
    Cold(Phase, Option<usize>),
    Cliff(Cliff),
    Scratch(Scratch),
    Live {
        blocks: u32,
        replaced: u32,
    },
    Streams {
        count: usize,
        size: u32,
    },
}

#[derive(Clone, Copy)]
pub enum Pattern {
    Replace(Shape, Streams),
    /// In a pool of its own, with a limit of 1 GiB.
    AtLimit,
    Handoff,
    /// By a kernel for device memory, and by a copy for pinned.
    Used,
}

/// The rows that match any of `filters`, or all if there is none.
pub fn select(filters: &[String], traces: &Path) -> Result<Vec<Row>> {
    let matches = |name: &str, filter: &str| {
        format!("/{name}/").contains(&format!("/{}/", filter.trim_matches('/')))
    };
    let wanted = |name: &str| filters.is_empty() || filters.iter().any(|f| matches(name, f));

    let mut rows: Vec<_> = synthetic().into_iter().filter(|row| wanted(&row.name)).collect();
    let mut paths = (fs::read_dir(traces).map_err(|e| format!("{}: {e}", traces.display()))?)
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    paths.sort();
    for path in paths {
        let file = path.file_name().unwrap_or_default().to_string_lossy();
        let stem = file.strip_suffix(".csv.gz").or(file.strip_suffix(".csv"));
        if let Some(name) = stem.map(|stem| format!("replay/{stem}")).filter(|name| wanted(name)) {
            rows.push(Row { name, workload: Workload::Replay(Trace::read(&path)?) });
        }
    }
    // Last, so that no other row runs beside their thousand streams.
    rows.sort_by_key(|row| matches!(row.workload, Workload::Streams { .. }));

    match filters.iter().find(|filter| !rows.iter().any(|row| matches(&row.name, filter))) {
        Some(filter) => Err(format!("no row matches `{filter}`: see --list").into()),
        None => Ok(rows),
    }
}

fn synthetic() -> Vec<Row> {
    let mut rows = Vec::new();
    let mut add = |name: String, workload| rows.push(Row { name, workload });

    let pair = ("pair", Pattern::Replace(PAIR, Streams::OnePerThread), &[1, 8, 16][..]);
    let churn = ("churn", Pattern::Replace(CHURN, Streams::OnePerThread), &[1, 8, 16][..]);
    let handoff = ("handoff", Pattern::Handoff, &[2, 16][..]);
    let shared_pair = ("shared-pair", Pattern::Replace(PAIR, Streams::Shared), &[8, 16][..]);
    let shared_churn = ("shared-churn", Pattern::Replace(CHURN, Streams::Shared), &[8, 16][..]);
    let used = |name| (name, Pattern::Used, &[1, 8][..]);
    let per_thread =
        ("per-thread-pair", Pattern::Replace(PAIR, Streams::PerThreadDefault), &[1, 8][..]);
    let wide = ("wide", Pattern::Replace(WIDE, Streams::OnePerThread), &[8][..]);
    let at_limit = ("at-limit", Pattern::AtLimit, &[8][..]);
    let on_device = [
        pair,
        churn,
        handoff,
        shared_pair,
        shared_churn,
        per_thread,
        wide,
        at_limit,
        used("kernel"),
    ];
    for (name, pattern, counts) in on_device {
        for &threads in counts {
            add(format!("device/{name}/{threads}"), Workload::Device(pattern, threads));
        }
    }
    for (name, pattern, counts) in [pair, churn, handoff, at_limit, used("upload")] {
        for &threads in counts {
            add(format!("pinned/{name}/{threads}"), Workload::Pinned(pattern, threads));
        }
    }

    for (name, phase) in [("grow", Phase::Grow), ("trim", Phase::Trim)] {
        add(format!("cold/{name}/free"), Workload::Cold(phase, None));
        add(format!("cold/{name}/limited"), Workload::Cold(phase, Some(16 << 30)));
    }
    Cliff::all().for_each(|(name, cliff)| add(name, Workload::Cliff(cliff)));
    for (name, zeroed) in [("uninit", false), ("zeros", true)] {
        for per_scope in [16, 1000] {
            let scratch = Scratch { per_scope, zeroed };
            add(format!("scratch/{name}/{per_scope}"), Workload::Scratch(scratch));
        }
    }
    for (name, most_replaced) in [("hot", 1000), ("random", u32::MAX)] {
        for blocks in [1000, 30_000, 1_000_000] {
            let replaced = most_replaced.min(blocks);
            add(format!("live/{name}/{blocks}"), Workload::Live { blocks, replaced });
        }
    }
    for (name, size) in [("small", 4096), ("large", 8 << 20)] {
        for count in [2, 50, 1000] {
            add(format!("streams/{name}/{count}"), Workload::Streams { count, size });
        }
    }
    rows
}
