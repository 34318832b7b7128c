//! Fences that know their place in a stream, so that one query can answer for many.
//!
//! The driver takes ten times as long to say that an event has passed as to say that it has not.

use std::sync::Arc;

use crate::backend::{Fence, RawStream};
use crate::error::Result;
use crate::sync::{AtomicU64, Ordering};

/// A fence that is never recorded again.
#[derive(Clone)]
pub(crate) struct Milestone {
    pub(super) fence: Fence,
    /// The epoch that it ended, and the highest of its timeline that is known to have passed. To hold
    /// the timeline itself would keep its stream alive.
    pub(super) place: Option<(u64, Arc<AtomicU64>)>,
}

impl From<Fence> for Milestone {
    fn from(fence: Fence) -> Self {
        Self { fence, place: None }
    }
}

impl Milestone {
    pub(super) fn has_passed(&self) -> Result<bool> {
        if self.is_known_to_have_passed() {
            return Ok(true);
        }
        let has_passed = self.fence.has_passed()?;
        if has_passed && let Some((epoch, passed)) = &self.place {
            passed.fetch_max(*epoch, Ordering::AcqRel);
        }
        Ok(has_passed)
    }

    pub(crate) fn wait(&self) -> Result<()> {
        self.fence.wait()
    }

    pub(crate) fn hold_back(&self, stream: RawStream) -> Result<()> {
        self.fence.hold_back(stream)
    }

    /// Whether a query would tell something new, about this milestone and the earlier ones.
    pub(crate) fn is_worth_scouting(&self) -> bool {
        self.place.is_some() && !self.is_known_to_have_passed()
    }

    /// Learns how far a stream has got among `milestones`, asking from the last backwards. Returns
    /// how many it has not reached.
    pub(crate) fn scout(milestones: &[Self]) -> usize {
        milestones.iter().rev().take_while(|milestone| milestone.has_passed() != Ok(true)).count()
    }

    pub(super) fn is_known_to_have_passed(&self) -> bool {
        self.place.as_ref().is_some_and(|(epoch, passed)| *epoch <= passed.load(Ordering::Acquire))
    }
}
