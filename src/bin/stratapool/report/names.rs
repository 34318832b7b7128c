//! Numbers a trace's tags, or its threads, in bounded memory.

use std::collections::HashMap;
use std::rc::Rc;

const BUDGET_BYTES: usize = 256 << 10;

pub struct Names {
    all: Vec<Rc<str>>,
    numbers: HashMap<Rc<str>, usize>,
    bytes: usize,
    /// The number given last, which spares most rows a look-up.
    recent: usize,
    pub overflowed: bool,
}

impl Names {
    const NONE: usize = 0;
    const OTHER: usize = 1;

    /// `none` stands for an empty name, and `other` for every new one once the budget is spent.
    pub fn new(none: &str, other: &str) -> Self {
        let all = vec![Rc::from(none), Rc::from(other)];
        let numbers = all.iter().cloned().zip(0..).collect();
        Self { all, numbers, bytes: 0, recent: Self::NONE, overflowed: false }
    }

    pub fn number(&mut self, name: &[u8]) -> usize {
        if name.is_empty() {
            return Self::NONE;
        }
        if self.all[self.recent].as_bytes() != name {
            self.recent = self.look_up(&String::from_utf8_lossy(name));
        }
        self.recent
    }

    pub fn name(&self, number: usize) -> &str {
        &self.all[number]
    }

    pub fn all(&self) -> &[Rc<str>] {
        &self.all
    }

    fn look_up(&mut self, name: &str) -> usize {
        if let Some(&number) = self.numbers.get(name) {
            return number;
        }
        if self.bytes + name.len() > BUDGET_BYTES {
            self.overflowed = true;
            return Self::OTHER;
        }
        self.bytes += name.len();
        let name = Rc::<str>::from(name);
        self.numbers.insert(name.clone(), self.all.len());
        self.all.push(name);
        self.all.len() - 1
    }
}
