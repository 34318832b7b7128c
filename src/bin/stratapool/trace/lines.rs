//! Turns a file's bytes into numbered lines of bounded length.

use std::io::{self, BufRead, BufReader, ErrorKind};

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};

use super::error::{Cause, Error};
use super::format::MAX_LINE_BYTES;
use super::source::{self, Source};

pub(super) struct Line<'a> {
    /// Always ends in LF, CR or CRLF: one is added where the file has none.
    pub text: &'a [u8],
    pub number: u64,
    /// Whether the line end was the file's own.
    pub terminated: bool,
}

pub(super) struct Lines<'r> {
    input: BufReader<DecodeReaderBytes<Source<'r>, Vec<u8>>>,
    gzip: bool,
    gzip_was_cut: bool,
    text: Vec<u8>,
    number: u64,
}

impl<'r> Lines<'r> {
    /// Knows UTF-16 by its byte-order mark.
    pub fn new(source: Source<'r>) -> Self {
        let gzip = source.packed_bytes().is_some();
        let input =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
        Self {
            input: BufReader::with_capacity(MAX_LINE_BYTES, input),
            gzip,
            gzip_was_cut: false,
            text: Vec::new(),
            number: 0,
        }
    }

    /// How many lines have been read.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Whether the gzip data ended before its checksum.
    pub fn gzip_was_cut(&self) -> bool {
        self.gzip_was_cut
    }

    pub fn next(&mut self) -> Result<Option<Line<'_>>, Error> {
        let number = self.number + 1;
        let terminated = self.read_line().map_err(|cause| Error::at(number, cause))?;
        if self.text.is_empty() {
            return Ok(None);
        }
        if !terminated {
            self.text.push(b'\n');
        }
        self.number = number;
        Ok(Some(Line { text: &self.text, number, terminated }))
    }

    /// Fills `text`, and says whether a line end was found.
    fn read_line(&mut self) -> Result<bool, Cause> {
        self.text.clear();
        while self.fill()? {
            let buffer = self.input.buffer();
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            if self.text.len() + end.unwrap_or(buffer.len()) > MAX_LINE_BYTES {
                return self.skip_unwritten_tail().map(|()| false);
            }
            let taken = end.map_or(buffer.len(), |end| end + 1);
            self.text.extend_from_slice(&buffer[..taken]);
            self.input.consume(taken);
            if end.is_some() {
                if self.text.ends_with(b"\r") && self.fill()? && self.input.buffer()[0] == b'\n' {
                    self.text.push(b'\n');
                    self.input.consume(1);
                }
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// After a power cut a file can end in any number of zero bytes that were never written.
    /// Every other overlong line is refused, as is a file that is zeros from the start.
    fn skip_unwritten_tail(&mut self) -> Result<(), Cause> {
        while self.fill()? {
            let buffer = self.input.buffer();
            if self.number == 0 || buffer.iter().any(|&byte| byte != 0) {
                return Err(Cause::LineTooLong);
            }
            self.input.consume(buffer.len());
        }
        self.text.truncate(MAX_LINE_BYTES - 1);
        self.text.push(0);
        Ok(())
    }

    /// Says whether the buffer now holds anything.
    fn fill(&mut self) -> Result<bool, Cause> {
        while !self.gzip_was_cut {
            match self.input.fill_buf() {
                Ok(buffer) => return Ok(!buffer.is_empty()),
                Err(error) => self.recover_from(error)?,
            }
        }
        Ok(false)
    }

    #[cold]
    fn recover_from(&mut self, error: io::Error) -> Result<(), Cause> {
        match error.kind() {
            ErrorKind::Interrupted => {}
            ErrorKind::UnexpectedEof if self.gzip => self.gzip_was_cut = true,
            _ if self.gzip && source::is_damage(&error) => return Err(Cause::Gzip(error)),
            _ => return Err(Cause::Io(error)),
        }
        Ok(())
    }
}
