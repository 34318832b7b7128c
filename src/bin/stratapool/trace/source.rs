//! Unpacks a file and tells what it holds, by its first bytes, so that names do not matter and
//! pipes work.

use std::io::{self, Cursor, ErrorKind, Read, Take};

use flate2::read::MultiGzDecoder;

use super::error::{Cause, Error};

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const OTHER_FORMATS: [(&[u8], &str); 8] = [
    (b"PK\x03\x04", "a zip archive, a spreadsheet workbook or a file from `torch.save`"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zXZ\0", "compressed with xz"),
    (b"BZh91AY&SY", "compressed with bzip2"),
    (GZIP_MAGIC, "gzipped twice"),
    (b"(dp0\n", "a pickle of protocol 0, and only protocols 2 to 5 are read"),
    (b"}q\0", "a pickle of protocol 1, and only protocols 2 to 5 are read"),
    (b"{\"segments", "a snapshot as JSON"),
];
const LONGEST_MAGIC: u64 = 10;

pub(super) struct Source<'r> {
    /// The first bytes of the contents, and the error that ended them, are given out again.
    head: Cursor<Vec<u8>>,
    head_error: Option<io::Error>,
    rest: Packing<'r>,
}

enum Packing<'r> {
    Plain(Box<dyn Read + 'r>),
    /// The `Take` never runs out: it only counts.
    Gzip(Box<MultiGzDecoder<Take<Box<dyn Read + 'r>>>>),
}

impl<'r> Source<'r> {
    pub fn open(mut input: impl Read + 'r) -> Result<Self, Error> {
        let mut head = Vec::new();
        (input.by_ref().take(LONGEST_MAGIC).read_to_end(&mut head))
            .map_err(|error| Error::of_file(Cause::Io(error)))?;
        let mut head_error = None;
        let rest = if head.starts_with(GZIP_MAGIC) {
            let packed: Box<dyn Read> = Box::new(Cursor::new(head.split_off(0)).chain(input));
            let mut decoder = Box::new(MultiGzDecoder::new(packed.take(u64::MAX)));
            head_error = decoder.by_ref().take(LONGEST_MAGIC).read_to_end(&mut head).err();
            Packing::Gzip(decoder)
        } else {
            Packing::Plain(Box::new(input))
        };
        match OTHER_FORMATS.iter().find(|(magic, _)| head.starts_with(magic)) {
            Some((_, name)) => Err(Error::of_file(Cause::OtherFormat(name))),
            None => Ok(Self { head: Cursor::new(head), head_error, rest }),
        }
    }

    /// A pickle begins with its protocol's number, which is below any character of text.
    pub fn is_pickle(&self) -> bool {
        matches!(self.head.get_ref()[..], [0x80] | [0x80, ..b'\t', ..])
    }

    /// How much gzip data has been read, unless the file is plain.
    pub fn packed_bytes(&self) -> Option<u64> {
        match &self.rest {
            Packing::Plain(_) => None,
            Packing::Gzip(decoder) => Some(u64::MAX - decoder.get_ref().limit()),
        }
    }
}

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.head.position() < self.head.get_ref().len() as u64 {
            return self.head.read(buffer);
        }
        match (self.head_error.take(), &mut self.rest) {
            (Some(error), _) => Err(error),
            (None, Packing::Plain(input)) => input.read(buffer),
            (None, Packing::Gzip(decoder)) => decoder.read(buffer),
        }
    }
}

/// Whether an error from gzipped input is the fault of the data, and not of the disk or the pipe.
pub(super) fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::InvalidData)
}
