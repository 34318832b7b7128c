//! What a program has set for the global pools before their first use. It wins over the environment.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::pool::{Builder, Pool};

/// The kinds of memory that can have a limit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[expect(clippy::exhaustive_enums, reason = "it is not public API")]
pub enum Limited {
    /// A GPU's own.
    Device,
    /// What is pinned for it.
    Pinned,
}

/// As for the builder's methods of the same names.
pub struct Settings {
    /// See [`Builder::slack`].
    pub slack: Option<f64>,
    /// See [`Builder::release_after`].
    pub release_after: Option<Duration>,
    /// See [`Builder::overflow_limit`].
    pub overflow_limit: Option<usize>,
    pub(super) limits: BTreeMap<(usize, Limited), usize>,
}

impl Settings {
    pub(super) const fn new() -> Self {
        Self { slack: None, release_after: None, overflow_limit: None, limits: BTreeMap::new() }
    }

    pub(super) fn builder_for(&self, ordinal: usize) -> Builder {
        let limit = |kind| self.limits.get(&(ordinal, kind)).copied();
        let builder = self.slack.into_iter().fold(Pool::builder(), Builder::slack);
        let builder = self.release_after.into_iter().fold(builder, Builder::release_after);
        let builder = self.overflow_limit.into_iter().fold(builder, Builder::overflow_limit);
        let builder = limit(Limited::Device).into_iter().fold(builder, Builder::device_limit);
        limit(Limited::Pinned).into_iter().fold(builder, Builder::pinned_limit)
    }
}
