//! The work of a simulated capture, and what each piece of it depends on.

use std::collections::BTreeSet;

/// A piece of work, or with none a place where two streams meet.
struct Node<W> {
    work: Option<W>,
    after: Vec<usize>,
}

/// Node 0 is the capture's beginning.
pub(super) struct Nodes<W>(Vec<Node<W>>);

impl<W: Clone> Nodes<W> {
    pub(super) fn new() -> Self {
        Self(vec![Node { work: None, after: Vec::new() }])
    }

    pub(super) fn add(&mut self, work: Option<W>, after: Vec<usize>) -> usize {
        self.0.push(Node { work, after });
        self.0.len() - 1
    }

    /// The work in the order of its capture.
    pub(super) fn as_captured(&self) -> Vec<W> {
        self.0.iter().filter_map(|node| node.work.clone()).collect()
    }

    /// The work in the legal order that is least like that: of two branches, the later runs first.
    /// `None` if some of it does not lead to `last`, because its stream was never joined.
    pub(super) fn branches_swapped(&self, last: usize) -> Option<Vec<W>> {
        let (mut order, mut done, mut path) = (Vec::new(), BTreeSet::new(), vec![last]);
        while let Some(&node) = path.last() {
            match self.0[node].after.iter().filter(|earlier| !done.contains(*earlier)).max() {
                Some(&earlier) => path.push(earlier),
                None => {
                    order.extend(self.0[node].work.clone());
                    done.extend(path.pop());
                }
            }
        }
        (order.len() == self.0.iter().filter(|node| node.work.is_some()).count()).then_some(order)
    }
}
