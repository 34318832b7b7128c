//! A pickle's values. They name each other by number, so a value that is shared is held once, and
//! neither a cycle nor any depth needs recursion, even to drop it.

use std::cell::Cell;

use super::super::fault::Fault;
use super::super::format::{MAX_RECORDS, MAX_VISITS_PER_VALUE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id(u32);

pub enum Object {
    /// Wide enough for a pointer that was written with a sign or without.
    Integer(i128),
    Text(Box<str>),
    /// Also a tuple or a set.
    List(Vec<Id>),
    /// Each key, and then its value.
    Dict(Vec<Id>),
    None,
    /// Data that nothing here reads, such as a float.
    Other,
}

#[derive(Default)]
pub struct Graph {
    objects: Vec<Object>,
    /// A few bytes can name a long list many times, so reading is counted against the file's size.
    visits_left: Cell<u64>,
    records_read: Cell<u64>,
}

impl Graph {
    pub fn add(&mut self, object: Object) -> Id {
        let id = u32::try_from(self.objects.len()).expect("the limit on memory is reached first");
        self.objects.push(object);
        Id(id)
    }

    pub fn get(&self, id: Id) -> &Object {
        &self.objects[id.0 as usize]
    }

    pub fn get_mut(&mut self, id: Id) -> &mut Object {
        &mut self.objects[id.0 as usize]
    }

    /// Allows for reading one more value that the file spells out or refers to.
    pub fn allow_visits(&mut self) {
        *self.visits_left.get_mut() += MAX_VISITS_PER_VALUE;
    }

    pub fn list(&self, id: Id) -> Result<&[Id], Fault> {
        match self.get(id) {
            Object::List(items) => self.visit(items),
            _ => Err(Fault::IsNot("a list")),
        }
    }

    pub fn fields(&self, id: Id) -> Result<Fields<'_>, Fault> {
        let Object::Dict(pairs) = self.get(id) else { return Err(Fault::IsNot("a dict")) };
        if self.records_read.replace(self.records_read.get() + 1) == MAX_RECORDS {
            return Err(Fault::TooManyRecords);
        }
        Ok(Fields { graph: self, pairs: self.visit(pairs)? })
    }

    fn visit<'g>(&self, ids: &'g [Id]) -> Result<&'g [Id], Fault> {
        let left = self.visits_left.get().checked_sub(ids.len() as u64).ok_or(Fault::Repeats)?;
        self.visits_left.set(left);
        Ok(ids)
    }
}

/// A dict. A field whose value is `None` counts as absent.
#[derive(Clone, Copy)]
pub struct Fields<'g> {
    graph: &'g Graph,
    pairs: &'g [Id],
}

impl<'g> Fields<'g> {
    pub fn get(self, key: &str) -> Option<Id> {
        let is_key = |id| matches!(self.graph.get(id), Object::Text(text) if **text == *key);
        let pair = self.pairs.chunks_exact(2).rfind(|pair| is_key(pair[0]))?;
        (!matches!(self.graph.get(pair[1]), Object::None)).then_some(pair[1])
    }

    /// A field that must be there, read by one of the methods below.
    pub fn required<T>(
        self,
        key: &'static str,
        read: fn(Self, &'static str) -> Result<Option<T>, Fault>,
    ) -> Result<T, Fault> {
        read(self, key)?.ok_or(Fault::MissingField(key))
    }

    pub fn unsigned(self, key: &'static str) -> Result<Option<u64>, Fault> {
        self.read(key, "a whole number from 0 to 2^64 - 1", |object| match *object {
            Object::Integer(number) => number.try_into().ok(),
            _ => None,
        })
    }

    /// The bits of a pointer or a stream, which PyTorch may write as a signed number.
    pub fn handle(self, key: &'static str) -> Result<Option<u64>, Fault> {
        self.read(key, "a whole number of 64 bits", |object| match *object {
            Object::Integer(number) => {
                (u64::try_from(number).or(i64::try_from(number).map(i64::cast_unsigned))).ok()
            }
            _ => None,
        })
    }

    pub fn text(self, key: &'static str) -> Result<Option<&'g str>, Fault> {
        self.read(key, "a string", |object| match object {
            Object::Text(text) => Some(&**text),
            _ => None,
        })
    }

    pub fn list(self, key: &'static str) -> Result<Option<&'g [Id]>, Fault> {
        let items = self.read(key, "a list", |object| match object {
            Object::List(items) => Some(items),
            _ => None,
        })?;
        items.map(|items| self.graph.visit(items)).transpose()
    }

    fn read<T>(
        self,
        key: &'static str,
        expected: &'static str,
        convert: impl FnOnce(&'g Object) -> Option<T>,
    ) -> Result<Option<T>, Fault> {
        let convert = |id| convert(self.graph.get(id)).ok_or(Fault::Field(key, expected));
        self.get(key).map(convert).transpose()
    }
}
