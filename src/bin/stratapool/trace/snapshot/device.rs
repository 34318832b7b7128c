//! Finds each device's part of a snapshot, and chooses the one to read.

use super::super::error::Error;
use super::super::fault::Fault;
use super::graph::{Fields, Graph, Id, Object};
use super::history::{History, Verb};
use super::segments::{self, Held};

/// More than one machine has.
const MAX_NAMED: usize = 16;

pub struct Device {
    pub ordinal: usize,
    pub history: History,
    pub held: Held,
}

impl Device {
    /// Those that have a history. There is at least one.
    pub fn all(graph: &Graph, root: Id) -> Result<Vec<Self>, Error> {
        let (segments, lists) = parts(graph, root).map_err(|fault| Error::of_file(fault.into()))?;
        let mut held = segments::read(graph, segments)?;
        let mut devices = Vec::new();
        for (ordinal, &list) in lists.iter().enumerate() {
            let history = History::read(graph, ordinal, list)?;
            // The profiler adds a list for the CPU after those of the GPUs.
            let is_cpu = history.is_from_profiler && ordinal > 0 && ordinal + 1 == lists.len();
            if history.has_requests() && !is_cpu {
                let held = held.remove(&ordinal).unwrap_or_default();
                devices.push(Self { ordinal, history, held });
            }
        }
        if devices.is_empty() {
            return Err(Error::of_file(Fault::NoHistory.into()));
        }
        Ok(devices)
    }

    /// Takes out the one that was asked for, or else the one in the most trouble.
    pub fn choose(devices: &mut Vec<Self>, asked: Option<usize>) -> Result<Self, Fault> {
        let trouble =
            |device: &Self| (device.history.has(Verb::OutOfMemory), device.peak_reserved());
        let index = match asked {
            Some(device) => (devices.iter().position(|it| it.ordinal == device))
                .ok_or_else(|| Fault::NoSuchDevice { device, others: Self::names(devices) })?,
            // Of equal keys the last wins, and the first device should.
            None => ((0..devices.len()).rev().max_by_key(|&index| trouble(&devices[index])))
                .ok_or(Fault::NoHistory)?,
        };
        Ok(devices.remove(index))
    }

    /// Such as `devices 0, 2`.
    pub fn names(devices: &[Self]) -> String {
        let ordinals = devices.iter().take(MAX_NAMED).map(|device| device.ordinal.to_string());
        let more = (devices.len() > MAX_NAMED).then(|| "...".into());
        let noun = if devices.len() == 1 { "device" } else { "devices" };
        format!("{noun} {}", ordinals.chain(more).collect::<Vec<_>>().join(", "))
    }

    /// `None` if the snapshot does not show the allocator's segments.
    pub fn peak_reserved(&self) -> Option<u64> {
        let peak = self.history.reserved(self.held.reserved).into_iter().max();
        peak.filter(|&peak| peak > 0 && !self.history.is_from_profiler)
    }
}

/// The lists `segments` and `device_traces`.
fn parts(graph: &Graph, root: Id) -> Result<(&[Id], &[Id]), Fault> {
    let has = |id, key| graph.fields(id).is_ok_and(|fields| fields.get(key).is_some());
    match graph.get(root) {
        Object::List(items) if items.first().is_some_and(|&item| has(item, "total_size")) => {
            Err(Fault::OnlySegments)
        }
        _ if has(root, "segments") || has(root, "device_traces") => {
            let root = graph.fields(root)?;
            let lists = root.list("device_traces")?.unwrap_or_default();
            Ok((root.required("segments", Fields::list)?, lists))
        }
        _ => Err(Fault::NotASnapshot),
    }
}
