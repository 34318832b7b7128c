//! Turns a file's bytes into numbered lines of bounded length.

use std::io::{self, BufRead, BufReader, Cursor, ErrorKind, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

use super::error::{Cause, Error};
use super::format::MAX_LINE_BYTES;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const OTHER_FORMATS: [(&[u8], &str); 4] = [
    (b"PK\x03\x04", "a zip archive or a spreadsheet workbook"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zXZ\0", "compressed with xz"),
    (b"BZh91AY&SY", "compressed with bzip2"),
];
const LONGEST_MAGIC: u64 = 10;

pub(super) struct Line<'a> {
    /// Always ends in LF, CR or CRLF: one is added where the file has none.
    pub text: &'a [u8],
    pub number: u64,
    /// Whether the line end was the file's own.
    pub terminated: bool,
}

pub(super) struct Lines<'r> {
    input: BufReader<Box<dyn Read + 'r>>,
    gzip: bool,
    gzip_was_cut: bool,
    text: Vec<u8>,
    number: u64,
}

impl<'r> Lines<'r> {
    /// Knows gzip and UTF-16 by their first bytes, so that names do not matter and pipes work.
    pub fn open(mut input: impl Read + 'r) -> Result<Self, Error> {
        let mut magic = Vec::new();
        (input.by_ref().take(LONGEST_MAGIC).read_to_end(&mut magic))
            .map_err(|error| Error::of_file(Cause::Io(error)))?;
        if let Some((_, name)) = OTHER_FORMATS.iter().find(|(m, _)| magic.starts_with(m)) {
            return Err(Error::of_file(Cause::OtherFormat(name)));
        }
        let gzip = magic.starts_with(GZIP_MAGIC);
        let input = Cursor::new(magic).chain(input);
        let mut decoder = DecodeReaderBytesBuilder::new();
        decoder.utf8_passthru(true).strip_bom(true);
        let input: Box<dyn Read> = if gzip {
            Box::new(decoder.build(MultiGzDecoder::new(input)))
        } else {
            Box::new(decoder.build(input))
        };
        Ok(Self {
            input: BufReader::with_capacity(MAX_LINE_BYTES, input),
            gzip,
            gzip_was_cut: false,
            text: Vec::new(),
            number: 0,
        })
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
            ErrorKind::InvalidInput | ErrorKind::InvalidData if self.gzip => {
                return Err(Cause::Gzip(error));
            }
            _ => return Err(Cause::Io(error)),
        }
        Ok(())
    }
}
