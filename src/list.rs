//! A list that only grows, so that a look-up takes no lock.

use crate::sync::unmodelled::OnceLock;

pub(crate) struct GrowingList<T>(OnceLock<Box<(T, Self)>>);

impl<T> GrowingList<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    #[inline]
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        std::iter::successors(self.0.get(), |node| node.1.0.get()).map(|node| &node.0)
    }

    /// The first item that `matches`. If there is none, `make` is called once and must give one.
    pub(crate) fn find_or_add(
        &self,
        matches: impl Fn(&T) -> bool,
        mut make: impl FnMut() -> T,
    ) -> &T {
        let (item, rest) = &**self.0.get_or_init(|| Box::new((make(), Self::new())));
        if matches(item) { item } else { rest.find_or_add(matches, make) }
    }
}
