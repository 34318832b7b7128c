//! What a freed block can be waiting for.

use std::sync::Arc;

use super::milestone::Milestone;
use super::stream::{Need, Stream};
use crate::backend::{Graph, RawStream};
use crate::error::Result;

#[derive(Clone)]
pub(crate) enum Wait {
    Fence(RawStream, Milestone),
    /// All that is queued on a stream which cannot be fenced yet.
    Stream(Arc<Stream>),
    Graph(Arc<Graph>),
    /// A fence failed, so nothing can ever show that the block is idle. It is in quarantine.
    Forever,
}

impl Wait {
    pub(super) fn for_stream(stream: Arc<Stream>, need: Need) -> Self {
        match stream.fence(need, None) {
            Ok(Some(fence)) => Self::Fence(stream.raw, fence.into()),
            Ok(None) => Self::Stream(stream),
            Err(error) => Self::quarantine(&error),
        }
    }

    pub(super) fn quarantine(error: &crate::error::Error) -> Self {
        tracing::warn!(%error, "a fence failed, so its block will not be reused");
        Self::Forever
    }

    /// Waits with the same number tend to end in the order in which they began.
    pub(crate) fn queue(&self) -> u64 {
        let of_stream =
            |raw: &RawStream| (raw.handle ^ raw.context) as u64 ^ raw.thread_bits() << 40;
        match self {
            Self::Fence(raw, _) => of_stream(raw),
            Self::Stream(stream) => !of_stream(&stream.raw),
            Self::Graph(graph) => Arc::as_ptr(graph) as u64,
            Self::Forever => 0,
        }
    }

    pub(crate) fn any_is_endless(waits: &[Self]) -> bool {
        waits.iter().any(|wait| matches!(wait, Self::Forever))
    }

    /// Whether it takes no driver call to say that the wait is over.
    pub(crate) fn is_known_to_be_over(&self) -> bool {
        matches!(self, Self::Fence(_, milestone) if milestone.is_known_to_have_passed())
    }

    /// What is left to wait for, if anything.
    pub(crate) fn poll(self, need: Need) -> Option<Self> {
        let wait = match self {
            Self::Stream(stream) if need != Need::AvoidGrowth || !stream.is_used_elsewhere() => {
                Self::for_stream(stream, need)
            }
            other => other,
        };
        let over: Result<bool> = match &wait {
            Self::Fence(_, milestone) => {
                milestone.has_passed().inspect_err(|_| milestone.fence.discard())
            }
            Self::Graph(graph) => Ok(graph.is_gone()),
            Self::Stream(_) | Self::Forever => Ok(false),
        };
        over.map_or_else(|error| Some(Self::quarantine(&error)), |over| (!over).then_some(wait))
    }
}
