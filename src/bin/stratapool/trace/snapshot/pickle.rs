//! Follows the instructions of a pickle that build data, and refuses those that import or call.
//!
//! `serde-pickle` copies a shared value for each reference to it. A snapshot shares its frames by
//! the million, and a few hundred bytes of nested sharing would fill any memory.

use super::super::error::{Cause, Error, excerpt};
use super::super::fault::Fault;
use super::super::format::{MAX_MARKS, MAX_STACK, MAX_STRING_BYTES};
use super::super::source::Source;
use super::graph::{Graph, Id, Object};
use super::input::Input;

const NO_VALUE: Fault = Fault::Damaged("an instruction lacks the value that it works on");

pub struct Pickle {
    pub graph: Graph,
    pub root: Id,
    /// Whether the file goes on after the pickle.
    pub has_sequel: bool,
}

/// Reads a pickle whose values take at most `room` bytes.
pub fn load(source: Source<'_>, room: u64) -> Result<Pickle, Error> {
    let (graph, stack, marks, memo) = Default::default();
    let mut machine = Machine { input: Input::new(source), graph, stack, marks, memo, held: 0 };
    loop {
        let offset = machine.input.offset();
        let locate = |cause: Cause| Error::within(format!("byte {offset}"), cause);
        if let Some(root) = machine.step().map_err(locate)? {
            let has_sequel = machine.input.finish(MAX_STRING_BYTES).map_err(locate)? > 0;
            return Ok(Pickle { graph: machine.graph, root, has_sequel });
        }
        if machine.held > room {
            return Err(locate(Fault::TooLarge(room).into()));
        }
    }
}

struct Machine<'r> {
    input: Input<'r>,
    graph: Graph,
    stack: Vec<Id>,
    /// Heights of the stack, in rising order and none above it. Only what is above the last can
    /// be taken.
    marks: Vec<usize>,
    memo: Vec<Option<Id>>,
    /// Bytes of memory. Every instruction adds some, so the limit also ends an endless input.
    held: u64,
}

impl Machine<'_> {
    /// Follows one instruction, and gives the pickle's value after the last. Each is named as in
    /// Python's `pickletools`.
    fn step(&mut self) -> Result<Option<Id>, Cause> {
        self.held += size_of::<Id>() as u64;
        match self.input.number::<1>()? as u8 {
            b'.' => return Ok(Some(self.pop()?)),  // STOP
            0x80 => self.protocol()?,              // PROTO
            0x95 => _ = self.input.number::<8>()?, // FRAME, which only helps buffering

            b'N' => self.create(Object::None)?,           // NONE
            0x88 | 0x89 => self.create(Object::Other)?,   // NEWTRUE, NEWFALSE
            b'G' => self.scalar::<8>(|_| Object::Other)?, // BINFLOAT
            b'K' => self.scalar::<1>(|bits| Object::Integer(bits.into()))?, // BININT1
            b'M' => self.scalar::<2>(|bits| Object::Integer(bits.into()))?, // BININT2
            b'J' => self.scalar::<4>(|bits| Object::Integer((bits as i32).into()))?, // BININT
            0x8a => self.string::<1>(long)?,              // LONG1
            0x8b => self.string::<4>(long)?,              // LONG4
            0x8c | b'U' => self.string::<1>(text)?,       // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => self.string::<4>(text)?,       // BINUNICODE, BINSTRING
            0x8d => self.string::<8>(text)?,              // BINUNICODE8
            b'C' => self.string::<1>(|_| Object::Other)?, // SHORT_BINBYTES
            b'B' => self.string::<4>(|_| Object::Other)?, // BINBYTES
            0x8e | 0x96 => self.string::<8>(|_| Object::Other)?, // BINBYTES8, BYTEARRAY8

            b'(' => self.mark()?,                              // MARK
            b'}' => self.create(Object::Dict(Vec::new()))?,    // EMPTY_DICT
            b']' | b')' | 0x8f => self.gather(Span::Last(0))?, // EMPTY_LIST, _TUPLE, _SET
            opcode @ 0x85..=0x87 => self.gather(Span::Last((opcode - 0x84).into()))?, // TUPLE1 to 3
            b't' | b'l' | 0x91 => self.gather(Span::Marked)?,  // TUPLE, LIST, FROZENSET
            b'a' => self.append(Span::Last(1))?,               // APPEND
            b'e' | 0x90 => self.append(Span::Marked)?,         // APPENDS, ADDITEMS
            b's' => self.set_items(Span::Last(2))?,            // SETITEM
            b'u' => self.set_items(Span::Marked)?,             // SETITEMS
            b'0' => _ = self.pop()?,                           // POP
            b'1' => _ = self.take(Span::Marked)?,              // POP_MARK
            b'2' => self.push(self.top()?)?,                   // DUP

            0x94 => self.remember(self.memo.len() as u64)?, // MEMOIZE
            b'q' => self.with_number::<1>(Self::remember)?, // BINPUT
            b'r' => self.with_number::<4>(Self::remember)?, // LONG_BINPUT
            b'h' => self.with_number::<1>(Self::recall)?,   // BINGET
            b'j' => self.with_number::<4>(Self::recall)?,   // LONG_BINGET

            opcode => return Err(self.refuse(opcode)?.into()),
        }
        Ok(None)
    }

    #[cold]
    fn refuse(&mut self, opcode: u8) -> Result<Fault, Cause> {
        Ok(match opcode {
            // GLOBAL, INST
            b'c' | b'i' => Fault::Imports {
                module: excerpt(self.input.line()?),
                name: excerpt(self.input.line()?),
            },
            0x93 => match [self.pop()?, self.pop()?].map(|id| self.graph.get(id)) {
                [Object::Text(name), Object::Text(module)] => Fault::Imports {
                    module: excerpt(module.as_bytes()),
                    name: excerpt(name.as_bytes()),
                },
                _ => Fault::Calls("STACK_GLOBAL"),
            },
            b'R' => Fault::Calls("REDUCE"),
            b'b' => Fault::Calls("BUILD"),
            b'o' => Fault::Calls("OBJ"),
            0x81 => Fault::Calls("NEWOBJ"),
            0x92 => Fault::Calls("NEWOBJ_EX"),
            0x82..=0x84 => Fault::Calls("EXT"),
            b'P' | b'Q' => Fault::Calls("PERSID"),
            _ => Fault::UnknownOpcode(opcode),
        })
    }

    fn protocol(&mut self) -> Result<(), Cause> {
        match self.input.number::<1>()? as u8 {
            2..=5 => Ok(()),
            protocol => Err(Fault::Protocol(protocol).into()),
        }
    }

    fn with_number<const N: usize>(
        &mut self,
        act: impl FnOnce(&mut Self, u64) -> Result<(), Fault>,
    ) -> Result<(), Cause> {
        let number = self.input.number::<N>()?;
        Ok(act(self, number)?)
    }

    fn scalar<const N: usize>(&mut self, convert: fn(u64) -> Object) -> Result<(), Cause> {
        self.with_number::<N>(|machine, bits| machine.create(convert(bits)))
    }

    fn string<const N: usize>(&mut self, convert: fn(&[u8]) -> Object) -> Result<(), Cause> {
        let bytes = self.input.string::<N>()?;
        let object = convert(bytes);
        self.held += if let Object::Text(text) = &object { text.len() } else { bytes.len() } as u64;
        Ok(self.create(object)?)
    }

    fn create(&mut self, object: Object) -> Result<(), Fault> {
        self.held += size_of::<Object>() as u64;
        let id = self.graph.add(object);
        self.push(id)
    }

    fn gather(&mut self, span: Span) -> Result<(), Fault> {
        let items = self.take(span)?;
        self.create(Object::List(items))
    }

    fn append(&mut self, span: Span) -> Result<(), Fault> {
        let items = self.take(span)?;
        match self.graph.get_mut(self.top()?) {
            Object::List(list) => extend(list, items),
            _ => return Err(Fault::Damaged("items are added to what is not a list")),
        }
        Ok(())
    }

    fn set_items(&mut self, span: Span) -> Result<(), Fault> {
        let pairs = self.take(span)?;
        match self.graph.get_mut(self.top()?) {
            Object::Dict(dict) if pairs.len().is_multiple_of(2) => extend(dict, pairs),
            Object::Dict(_) => return Err(Fault::Damaged("a key has no value")),
            _ => return Err(Fault::Damaged("keys are set in what is not a dict")),
        }
        Ok(())
    }

    fn remember(&mut self, key: u64) -> Result<(), Fault> {
        // Picklers count their keys up from 0, so a wild one is damage, and is given no table.
        if key > self.input.offset() + u64::from(u8::MAX) {
            return Err(Fault::Damaged("a shared value's number is out of sequence"));
        }
        let (key, known) = (key as usize, self.memo.len());
        if key >= known {
            self.held += ((key + 1 - known) * size_of::<Option<Id>>()) as u64;
            self.memo.resize(key + 1, None);
        }
        self.memo[key] = Some(self.top()?);
        Ok(())
    }

    fn recall(&mut self, key: u64) -> Result<(), Fault> {
        let id = self.memo.get(key as usize).copied().flatten();
        self.push(id.ok_or(Fault::Damaged("it refers to a value that it does not hold"))?)
    }

    fn mark(&mut self) -> Result<(), Fault> {
        if self.marks.len() == MAX_MARKS {
            return Err(Fault::TooDeep);
        }
        self.marks.push(self.stack.len());
        Ok(())
    }

    fn push(&mut self, id: Id) -> Result<(), Fault> {
        if self.stack.len() == MAX_STACK {
            return Err(Fault::TallStack);
        }
        self.graph.allow_visits();
        self.stack.push(id);
        Ok(())
    }

    fn top(&self) -> Result<Id, Fault> {
        Ok(self.stack[self.start_of_last(1)?])
    }

    fn pop(&mut self) -> Result<Id, Fault> {
        let last = self.start_of_last(1)?;
        Ok(self.stack.remove(last))
    }

    fn take(&mut self, span: Span) -> Result<Vec<Id>, Fault> {
        let start = match span {
            Span::Last(count) => self.start_of_last(count)?,
            Span::Marked => self.marks.pop().ok_or(NO_VALUE)?,
        };
        Ok(self.stack.drain(start..).collect())
    }

    fn start_of_last(&self, count: usize) -> Result<usize, Fault> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack.len().checked_sub(count).filter(|&start| start >= floor).ok_or(NO_VALUE)
    }
}

/// The values on top of the stack that an instruction takes.
enum Span {
    Last(usize),
    Marked,
}

/// Most lists are filled in one step, which then leaves no spare capacity.
fn extend(list: &mut Vec<Id>, items: Vec<Id>) {
    if list.is_empty() { *list = items } else { list.extend(items) }
}

fn text(bytes: &[u8]) -> Object {
    Object::Text(String::from_utf8_lossy(bytes).into())
}

/// Little-endian two's complement, of any length.
fn long(bytes: &[u8]) -> Object {
    let mut wide = [if bytes.last() >= Some(&0x80) { 0xff } else { 0 }; 16];
    let Some(low) = wide.get_mut(..bytes.len()) else { return Object::Other };
    low.copy_from_slice(bytes);
    Object::Integer(i128::from_le_bytes(wide))
}
