//! Writes the HTML page. Text from the trace reaches it only as JSON, and its scripts put that
//! text only into text nodes.

use std::io::{self, Write};
use std::path::Path;
use std::rc::Rc;

use serde::Serialize;

use super::history::{History, Life};
use super::sketch::Sketch;
use super::summary::{Failed, Holder, Summary};
use crate::job::Job;
use crate::trace::Residency;

const TEMPLATE: &str = include_str!("page.html");
const STYLE: &str = include_str!("page.css");
/// Each uses only those before it.
const SCRIPTS: [&str; 6] = [
    include_str!("text.js"),
    include_str!("model.js"),
    include_str!("timeline.js"),
    include_str!("heap.js"),
    include_str!("tables.js"),
    include_str!("main.js"),
];
/// The most holders of each sort to list for a peak.
const MAX_HOLDERS: usize = 100;

/// What `model.js` reads.
#[derive(Serialize)]
struct Data<'a> {
    name: String,
    events: u64,
    micros: Option<u64>,
    tags: &'a [Rc<str>],
    threads: &'a [Rc<str>],
    streams: Vec<String>,
    kinds: Vec<Kind<'a>>,
    failures: &'a [Failed],
    snapshot: Option<&'a Job>,
    warnings: Vec<&'a String>,
}

#[derive(Serialize)]
struct Kind<'a> {
    name: &'static str,
    allocations: u64,
    peak_event: u64,
    peak_live: usize,
    peak_blocks: usize,
    peak_reserved: usize,
    reserved_at_peak: usize,
    requested: u64,
    final_live: usize,
    /// By tag, stream, thread and size. These are exact even where blocks are left out.
    peak_holders: [&'a [Holder]; 4],
    /// Event, microseconds, live and reserved.
    samples: Vec<(u64, u64, usize, usize)>,
    blocks: Vec<Block>,
}

/// Size; event and microseconds of the allocation, and of the free or 0; tag, stream and thread;
/// the traced pointer, which a JavaScript number may not hold; the replay's address.
type Block = (usize, u64, u64, u64, u64, usize, usize, usize, String, u64);

pub fn write(
    out: &mut impl Write,
    trace: &Path,
    mut sketch: Sketch,
    history: &History,
    summary: &Summary,
) -> io::Result<()> {
    let kind = |residency| Kind::of(residency, &mut sketch, history, summary);
    let data = Data {
        name: match trace.file_name() {
            Some(name) if name != "-" => name.to_string_lossy().into(),
            _ => "standard input".into(),
        },
        events: summary.events,
        micros: history.now.micros,
        tags: history.tags.all(),
        threads: history.threads.all(),
        streams: (0..history.streams.len()).map(|stream| history.stream_name(stream)).collect(),
        kinds: Residency::ALL.into_iter().filter_map(kind).collect(),
        failures: &summary.failures,
        snapshot: summary.snapshot.as_ref(),
        warnings: summary.warnings.iter().chain(&summary.complaint).collect(),
    };
    // With no `<`, nothing can end the script element or open a comment in it.
    let json = serde_json::to_string(&data)?.replace('<', "\\u003c");
    let script = format!("\"use strict\";\n{}", SCRIPTS.join("\n"));
    // The data goes in last, so that nothing in it is taken for a placeholder.
    let page = TEMPLATE.replacen("{{style}}", STYLE, 1).replacen("{{script}}", &script, 1);
    out.write_all(page.replacen("{{data}}", &json, 1).as_bytes())
}

impl<'a> Kind<'a> {
    fn of(
        residency: Residency,
        sketch: &mut Sketch,
        history: &History,
        summary: &'a Summary,
    ) -> Option<Self> {
        let name = residency.name();
        let (peak, usage) = (summary.at_peak.get(name)?, summary.at_end.get(name)?.usage);
        let (samples, lives) = sketch.take(residency, history);
        let holders = [&peak.by_tag, &peak.by_stream, &peak.by_thread, &peak.by_size];
        Some(Self {
            name,
            allocations: history.kind(residency).allocations,
            peak_event: peak.when.event,
            peak_live: peak.live_bytes,
            peak_blocks: peak.live_blocks,
            peak_reserved: usage.peak_reserved_bytes,
            reserved_at_peak: peak.reserved_bytes,
            requested: usage.total_requested_bytes,
            final_live: usage.live_bytes,
            peak_holders: holders.map(|all| &all[..all.len().min(MAX_HOLDERS)]),
            samples: (samples.iter())
                .map(|s| (s.at.event, s.at.micros.unwrap_or(0), s.live, s.reserved))
                .collect(),
            blocks: lives.iter().map(block).collect(),
        })
    }
}

fn block(life: &Life) -> Block {
    let &Life { size, born, tag, stream, thread, pointer, address, .. } = life;
    let freed = life.freed.unwrap_or_default();
    let [from, to] = [born, freed].map(|moment| moment.micros.unwrap_or(0));
    (size, born.event, from, freed.event, to, tag, stream, thread, format!("{pointer:x}"), address)
}
