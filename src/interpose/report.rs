//! What `--report` prints as the program ends.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;

use super::contexts;
use super::index::{INDEX, Memory};
use super::options::Options;
use super::tally::{Count, LAST_FAILURE};
use crate::debug::warn;
use crate::error::Error;
use crate::residency::Residency;

/// Less than these is not worth a flag.
const NOTABLE_WAIT: Duration = Duration::from_millis(10);
const NOTABLE_BYTES: u64 = 64 << 20;

/// Runs after the program's exit handlers and static destructors, which may still free.
pub extern "C" fn at_end() {
    if let Some(options) = Options::if_read().filter(|options| options.report) {
        warn(format_args!("{}", lines(options).join("\nstratapool: ")));
    }
}

fn lines(options: &Options) -> Vec<String> {
    let [device, pinned, ordered] =
        [Count::DeviceBlocks, Count::PinnedBlocks, Count::OrderedBlocks].map(Count::get);
    let mut lines = vec![format!(
        "served {device} device, {pinned} pinned and {ordered} stream-ordered allocations"
    )];
    lines.extend(
        options.host_only.map(|why| format!("device memory was left to the driver, {why}")),
    );
    let peaks = peaks();
    lines.extend(peaks.iter().map(|(name, [live, reserved])| {
        format!("{name}: at most {} live, and {} reserved", ByteSize(*live), ByteSize(*reserved))
    }));
    if let moves @ 1.. =
        contexts::pools().iter().map(|pool| pool.stats().device.page_moves).sum::<u64>()
    {
        lines.push(format!("{moves} device pages were moved, to hold less"));
    }
    lines.push(leaks());
    let [calls, waits] = [Count::NanosInCalls, Count::NanosInWaits].map(Count::as_time);
    lines.push(format!("{calls:.1?} in allocation calls, {waits:.1?} of it waiting for the GPU"));
    let [asked, named, sparable] =
        [Count::PinnedBytes, Count::NamedBytes, Count::SparableBytes].map(Count::get);
    if asked > 0 {
        let (unused, asked) = (ByteSize(asked - named), ByteSize(asked));
        lines.push(format!(
            "no copy used {unused} of the {asked} of pinned memory that was asked for"
        ));
    }
    if options.pin_on_use {
        lines.push(format!("{} of it was never pinned", ByteSize(sparable)));
    }
    let failure = LAST_FAILURE.lock().clone();
    if let Some(error) = &failure {
        lines.push(format!(
            "{} of the requests failed, the last with: {error}",
            Count::Failures.get()
        ));
    }
    let is_loose = |[live, reserved]: &[u64; 2]| *reserved > live + live / 4 + NOTABLE_BYTES;
    let advice = [
        failure.as_ref().and_then(remedy).map(String::from),
        (!options.pin_on_use && sparable >= NOTABLE_BYTES)
            .then(|| format!("--pin-on-use would leave {} pageable", ByteSize(sparable))),
        (!options.no_wait && waits >= NOTABLE_WAIT)
            .then(|| format!("--no-wait could save up to {waits:.1?}")),
        peaks
            .values()
            .any(is_loose)
            .then(|| "a small --slack, such as 5%, would hold less memory".into()),
    ];
    let advice: Vec<_> = advice.into_iter().flatten().collect();
    lines.push(if advice.is_empty() { "no flag would help".into() } else { advice.join("; ") });
    lines
}

/// The flag that could have let a failed request succeed.
fn remedy(error: &Error) -> Option<&'static str> {
    let Error::OutOfMemory(failure) = error else { return None };
    match failure.residency {
        _ if failure.overflow.is_some() => Some("a larger --overflow-limit would give more room"),
        Residency::Device { .. } => Some("--overflow-limit would let host memory stand in"),
        _ => failure.at_limit.then_some("a larger --pinned-limit would give more room"),
    }
}

/// The most that was live, and reserved, in any one pool of each kind of memory.
fn peaks() -> BTreeMap<String, [u64; 2]> {
    let mut peaks = BTreeMap::<_, [u64; 2]>::new();
    for pool in contexts::pools() {
        for store in [pool.device_store(), pool.pinned_store(), pool.host().store()]
            .into_iter()
            .chain(pool.device_store().overflow())
        {
            let usage = store.usage();
            if usage.peak_reserved_bytes > 0 {
                let [live, reserved] =
                    peaks.entry(store.shared().residency.to_string()).or_default();
                *live = (*live).max(usage.peak_live_bytes as u64);
                *reserved = (*reserved).max(usage.peak_reserved_bytes as u64);
            }
        }
    }
    peaks
}

fn leaks() -> String {
    let (mut device, mut host) = ((0, 0), (0, 0));
    for shard in INDEX.shards() {
        for entry in shard.values() {
            let (count, bytes) = match entry.memory {
                Memory::Device(_) | Memory::Ordered(..) => &mut device,
                Memory::Host(_) => &mut host,
                Memory::Imported(_) => continue,
            };
            *count += 1;
            *bytes += entry.len as u64;
        }
    }
    let [device, host] = [(device, "device"), (host, "pinned")]
        .map(|((count, bytes), kind)| format!("{} in {count} {kind}", ByteSize(bytes)));
    format!("never freed: {device} and {host} allocations")
}
