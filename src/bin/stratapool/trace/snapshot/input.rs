//! The bytes of a pickle, counted, and within the limits on a string and on gzip's expansion.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};

use super::super::error::Cause;
use super::super::fault::Fault;
use super::super::format::{FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_STRING_BYTES};
use super::super::source::{self, Source};

/// Enough of a module's name to show it.
const LINE_BYTES: u64 = 256;

pub struct Input<'r> {
    source: BufReader<Source<'r>>,
    offset: u64,
    string: Vec<u8>,
}

impl<'r> Input<'r> {
    pub fn new(source: Source<'r>) -> Self {
        Self { source: BufReader::with_capacity(64 << 10, source), offset: 0, string: Vec::new() }
    }

    /// How many bytes have been read, after unpacking.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// A little-endian number of `N` bytes.
    pub fn number<const N: usize>(&mut self) -> Result<u64, Cause> {
        let mut bytes = [0; 8];
        self.source.read_exact(&mut bytes[..N]).map_err(|error| self.explain(error))?;
        self.advance(N)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their length, which is a number of `N` bytes.
    pub fn string<const N: usize>(&mut self) -> Result<&[u8], Cause> {
        let length = self.number::<N>()?;
        if length > MAX_STRING_BYTES {
            return Err(Fault::LongString.into());
        }
        self.string.resize(length as usize, 0);
        self.source.read_exact(&mut self.string).map_err(|error| self.explain(error))?;
        self.advance(self.string.len())?;
        Ok(&self.string)
    }

    /// The start of a line, without its end.
    pub fn line(&mut self) -> Result<&[u8], Cause> {
        self.string.clear();
        let read = self.source.by_ref().take(LINE_BYTES).read_until(b'\n', &mut self.string);
        self.advance(read.map_err(|error| self.explain(error))?)?;
        Ok(self.string.trim_ascii_end())
    }

    /// Reads what follows the pickle, so that gzip's checksum is compared, and counts it. More
    /// than `most` bytes are left unread.
    pub fn finish(&mut self, most: u64) -> Result<u64, Cause> {
        let read = io::copy(&mut self.source.by_ref().take(most), &mut io::sink());
        read.map_err(|error| self.explain(error))
    }

    fn advance(&mut self, bytes: usize) -> Result<(), Fault> {
        self.offset += bytes as u64;
        let expands = |packed| self.offset / MAX_EXPANSION > packed;
        if self.offset > FREE_EXPANSION_BYTES
            && self.source.get_ref().packed_bytes().is_some_and(expands)
        {
            return Err(Fault::Expands);
        }
        Ok(())
    }

    #[cold]
    fn explain(&self, error: io::Error) -> Cause {
        let is_gzip = self.source.get_ref().packed_bytes().is_some();
        match error.kind() {
            ErrorKind::UnexpectedEof => Fault::CutOff.into(),
            _ if is_gzip && source::is_damage(&error) => Cause::Gzip(error),
            _ => Cause::Io(error),
        }
    }
}
