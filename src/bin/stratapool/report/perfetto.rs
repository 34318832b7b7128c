//! Writes the Trace Event Format, which Perfetto opens: a process for each residency, with
//! counters for live and reserved bytes and a slice for each block.

use std::io::{self, Write};

use super::history::{Change, History, Life, Moment};
use crate::trace::Residency;

#[derive(Default)]
pub struct Writer {
    has_begun: bool,
    /// The last value of each residency's counter, once it has been named.
    reserved: [Option<usize>; Residency::ALL.len()],
}

impl Writer {
    pub fn add(
        &mut self,
        out: &mut impl Write,
        change: &Change,
        history: &History,
    ) -> io::Result<()> {
        let residency = match change {
            Change::Born(life) => {
                self.slice(out, 'b', life, history)?;
                let (size, pointer) = (life.size, life.pointer);
                let stream = history.streams[life.stream];
                write!(
                    out,
                    r#","args":{{"bytes":{size},"pointer":"{pointer:#x}","stream":"{stream:#x}","thread":"#
                )?;
                serde_json::to_writer(&mut *out, history.threads.name(life.thread))?;
                out.write_all(b"}}")?;
                life.residency
            }
            Change::Freed(life) => {
                self.slice(out, 'e', life, history)?;
                out.write_all(b"}")?;
                life.residency
            }
            Change::Refused(refusal) => {
                self.open(out, 'i', "allocation failed", refusal.residency, history.now)?;
                let (size, recorded) = (refusal.size, refusal.recorded);
                write!(out, r#","s":"p","args":{{"bytes":{size},"recorded":{recorded},"tag":"#)?;
                serde_json::to_writer(&mut *out, history.tags.name(refusal.tag))?;
                out.write_all(b"}}")?;
                refusal.residency
            }
        };
        self.count(out, residency, history)
    }

    /// Blocks that were never freed end with the trace.
    pub fn finish(&mut self, out: &mut impl Write, history: &History) -> io::Result<()> {
        for life in history.live() {
            self.slice(out, 'e', life, history)?;
            out.write_all(br#","args":{"never_freed":true}}"#)?;
        }
        self.begin(out)?;
        out.write_all(b"\n]}\n")
    }

    fn count(
        &mut self,
        out: &mut impl Write,
        residency: Residency,
        history: &History,
    ) -> io::Result<()> {
        let kind = history.kind(residency);
        let before = self.reserved[residency as usize].replace(kind.reserved);
        if before.is_none() {
            self.open(out, 'M', "process_name", residency, history.now)?;
            write!(out, r#","args":{{"name":"{} memory"}}}}"#, residency.name())?;
        }
        let reserved = (before != Some(kind.reserved)).then_some(("reserved", kind.reserved));
        for (name, bytes) in reserved.into_iter().chain([("live", kind.live)]) {
            self.open(out, 'C', name, residency, history.now)?;
            write!(out, r#","args":{{"bytes":{bytes}}}}}"#)?;
        }
        Ok(())
    }

    /// One end of a block's slice, with its object left open.
    fn slice(
        &mut self,
        out: &mut impl Write,
        phase: char,
        life: &Life,
        history: &History,
    ) -> io::Result<()> {
        self.open(out, phase, history.tags.name(life.tag), life.residency, history.now)?;
        write!(out, r#","cat":"block","id2":{{"local":"{:#x}"}}"#, life.born.event)
    }

    /// Starts an event's object. In a trace without times, each event takes a microsecond.
    fn open(
        &mut self,
        out: &mut impl Write,
        phase: char,
        name: &str,
        residency: Residency,
        at: Moment,
    ) -> io::Result<()> {
        let comma = if self.has_begun { "," } else { "" };
        self.begin(out)?;
        let (pid, ts) = (residency as usize + 1, at.micros.unwrap_or(at.event));
        write!(
            out,
            "{comma}\n{{\"ph\":\"{phase}\",\"pid\":{pid},\"tid\":{pid},\"ts\":{ts},\"name\":"
        )?;
        Ok(serde_json::to_writer(out, name)?)
    }

    fn begin(&mut self, out: &mut impl Write) -> io::Result<()> {
        if std::mem::replace(&mut self.has_begun, true) {
            return Ok(());
        }
        out.write_all(br#"{"traceEvents":["#)
    }
}
