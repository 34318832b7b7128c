//! Reads `segments`: what each device held when the snapshot was taken.

use std::collections::BTreeMap;

use super::super::error::Error;
use super::super::fault::Fault;
use super::graph::{Fields, Graph, Id, Object};

/// A block that the program had not given up, or that a stream was still using.
#[derive(Clone, Copy)]
pub struct Block {
    pub address: u64,
    /// As requested.
    pub size: u64,
    pub stream: u64,
    /// The stack of its allocation.
    pub frames: Option<Id>,
}

#[derive(Default)]
pub struct Held {
    pub reserved: u64,
    /// The part of `reserved` that is in private pools, as CUDA graphs have.
    pub private: u64,
    pub allocated: Vec<Block>,
    pub awaiting_free: Vec<Block>,
}

/// By device.
pub fn read(graph: &Graph, segments: &[Id]) -> Result<BTreeMap<usize, Held>, Error> {
    let mut devices = BTreeMap::new();
    for (index, &segment) in segments.iter().enumerate() {
        add(graph, segment, &mut devices)
            .map_err(|fault| Error::within(format!("segments[{index}]"), fault.into()))?;
    }
    Ok(devices)
}

fn add(graph: &Graph, segment: Id, devices: &mut BTreeMap<usize, Held>) -> Result<(), Fault> {
    let segment = graph.fields(segment)?;
    let held = devices.entry(segment.unsigned("device")?.unwrap_or(0) as usize).or_default();
    let total = segment.required("total_size", Fields::unsigned)?;
    held.reserved = held.reserved.saturating_add(total);
    let pool = segment.list("segment_pool_id")?.unwrap_or_default();
    if pool.iter().any(|&part| !matches!(graph.get(part), Object::Integer(0))) {
        held.private = held.private.saturating_add(total);
    }

    let stream = segment.handle("stream")?.unwrap_or(0);
    let mut next = segment.required("address", Fields::handle)?;
    for &block in segment.required("blocks", Fields::list)? {
        let block = graph.fields(block)?;
        // Blocks tile their segment, so not every writer gives their addresses.
        let address = block.handle("address")?.unwrap_or(next);
        let padded = block.required("size", Fields::unsigned)?;
        next = address.wrapping_add(padded);
        let list = match block.required("state", Fields::text)? {
            "inactive" => continue,
            "active_allocated" => &mut held.allocated,
            "active_pending_free" | "active_awaiting_free" => &mut held.awaiting_free,
            _ => return Err(Fault::Field("state", "one that PyTorch gives a block")),
        };
        // Before PyTorch 2.1, a block's request and its stack are in a list of its own.
        let (request, size) = match block.list("history")?.and_then(<[Id]>::first) {
            Some(&request) => (graph.fields(request)?, "real_size"),
            None => (block, "requested_size"),
        };
        let size = request.unsigned(size)?.filter(|&size| size > 0).unwrap_or(padded);
        list.push(Block { address, size, stream, frames: request.get("frames") });
    }
    Ok(())
}
