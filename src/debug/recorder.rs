//! Writes allocations to a file in RMM's format. A process's pools share one writer for each file.

use std::ffi::OsString;
use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::warn::warn;
use crate::backend::RawStream;
use crate::error::{Error, Result};
use crate::process::{ForkEpoch, PerProcess, at_exit};
use crate::residency::Residency;
use crate::stats::Allocation;
use crate::sync::Backoff;
use crate::sync::unmodelled::{Mutex, MutexGuard};
use crate::thread::ThreadId;

const HEADER: &[u8] = b"Thread,Time,Action,Pointer,Size,Stream,Residency,Tag\n";
const BUFFER: usize = 64 << 10;
/// A process that is killed loses the rows of about this long.
const FLUSH_PERIOD: Duration = Duration::from_millis(100);
/// A longer tag is cut, so that a row stays within what a reader accepts.
const MAX_TAG: usize = 4096;

/// They stay open, so that a later pool adds to a file, and another process sees that it is taken.
static RECORDERS: PerProcess<Mutex<Vec<Arc<Recorder>>>> = PerProcess::new();

#[derive(Clone, Copy)]
pub(super) enum Action {
    Allocate,
    Free,
    Failure,
}

pub(crate) struct Recorder {
    path: PathBuf,
    file: File,
    state: Mutex<State>,
}

struct State {
    /// Whole rows, not yet written.
    rows: Vec<u8>,
    /// This many bytes of rows are written out. Once nothing would flush them later, it is 0.
    threshold: usize,
    stopped: bool,
}

impl Recorder {
    /// The process's recorder for `path`, or for a name with its id if that file is another's.
    pub(crate) fn open(path: &Path, fork_epoch: ForkEpoch) -> Result<Arc<Self>> {
        let id = std::process::id().to_string();
        let named = path.to_str().filter(|path| path.contains("%p")).map(|p| p.replace("%p", &id));
        let (first, second) = match named {
            Some(named) => (Some(named.into()), None),
            None => ((!fork_epoch.is_in_fork()).then(|| path.into()), Some(with_suffix(path, &id))),
        };
        let mut recorders = RECORDERS.get().lock();
        let failure = |path: &Path, why: &dyn std::fmt::Display| {
            Error::Config(format!("cannot record to {}: {why}", path.display()).into())
        };
        for path in [first, second].into_iter().flatten() {
            match Self::open_among(&mut recorders, &path) {
                Ok(Some(recorder)) => return Ok(recorder),
                Ok(None) => {}
                Err(error) => return Err(failure(&path, &error)),
            }
        }
        Err(failure(path, &"another process is recording to it"))
    }

    fn open_among(recorders: &mut Vec<Arc<Self>>, path: &Path) -> io::Result<Option<Arc<Self>>> {
        let file = OpenOptions::new().write(true).create(true).truncate(false).open(path)?;
        let metadata = file.metadata()?;
        if let Some(known) = recorders.iter().find(|known| known.writes_to(path, &metadata)) {
            return Ok(Some(known.clone()));
        }
        if metadata.is_file() {
            if is_taken(&file) {
                return Ok(None);
            }
            file.set_len(0)?;
        }
        if recorders.is_empty() {
            at_exit(flush_at_exit);
            std::thread::Builder::new().name("stratapool-trace".into()).spawn(flush_for_ever)?;
        }
        recorders.retain(|known| Arc::strong_count(known) > 1 || !known.is_deleted());
        let state = Mutex::new(State { rows: HEADER.into(), threshold: BUFFER, stopped: false });
        let recorder = Arc::new(Self { path: path.into(), file, state });
        recorder.flush();
        recorders.push(recorder.clone());
        Ok(Some(recorder))
    }

    pub(super) fn record(&self, action: Action, block: &Allocation, stream: Option<RawStream>) {
        let mut state = self.state.lock();
        if state.stopped {
            return;
        }
        let action = match action {
            Action::Allocate => "allocate",
            Action::Free => "free",
            Action::Failure => "allocate failure",
        };
        let residency = match block.residency {
            Residency::Pageable => "pageable",
            Residency::Pinned => "pinned",
            Residency::Device { .. } => "device",
            Residency::Overflow { .. } => "overflow",
            Residency::Asleep { .. } => "asleep",
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (seconds, micros) = (now.as_secs(), now.subsec_micros());
        let (hour, minute, second) = (seconds / 3600 % 24, seconds / 60 % 60, seconds % 60);
        let (thread, stream) = (ThreadId::current().serial(), stream.map_or(0, name_of));
        let Allocation { address, requested_bytes, .. } = block;
        _ = write!(
            state.rows,
            "{thread},{hour:02}:{minute:02}:{second:02}.{micros:06},\
             {action},{address:#x},{requested_bytes},{stream:#x},{residency},"
        );
        push_tag(&mut state.rows, block.tag.unwrap_or_default());
        state.rows.push(b'\n');
        if state.rows.len() >= state.threshold {
            self.write_out(&mut state);
        }
    }

    pub(super) fn flush(&self) {
        self.write_out(&mut self.state.lock());
    }

    fn write_out(&self, state: &mut State) {
        if let Err(error) = (&self.file).write_all(&state.rows) {
            state.stopped = true;
            warn(format_args!("the recording in {} has stopped: {error}", self.path.display()));
        }
        state.rows.clear();
    }

    #[cfg(unix)]
    fn writes_to(&self, _: &Path, other: &Metadata) -> bool {
        use std::os::unix::fs::MetadataExt;
        self.file.metadata().is_ok_and(|own| (own.dev(), own.ino()) == (other.dev(), other.ino()))
    }

    #[cfg(not(unix))]
    fn writes_to(&self, path: &Path, _: &Metadata) -> bool {
        self.path.canonicalize().is_ok_and(|own| path.canonicalize().is_ok_and(|path| own == path))
    }

    fn is_deleted(&self) -> bool {
        #[cfg(unix)]
        return self
            .file
            .metadata()
            .is_ok_and(|own| std::os::unix::fs::MetadataExt::nlink(&own) == 0);
        #[cfg(not(unix))]
        !self.path.exists()
    }
}

/// Locks the file, unless another process has. Where there are no locks, it counts as free.
#[cfg(unix)]
fn is_taken(file: &File) -> bool {
    use std::os::fd::AsRawFd;
    // SAFETY: the descriptor is open.
    let failed = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } != 0;
    failed && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
}

#[cfg(not(unix))]
fn is_taken(_: &File) -> bool {
    false
}

/// Every thread's per-thread stream has the same handle, so its thread's number goes above that. No
/// created stream has such a handle, since those are aligned addresses. The numbers wrap, to stay within
/// the streams that a reader takes. The legacy stream is 0, as in RMM's logs.
fn name_of(stream: RawStream) -> u64 {
    let handle = if stream.handle == RawStream::LEGACY { 0 } else { stream.handle as u64 };
    stream.thread.map_or(0, |thread| (thread.serial() % 512) << 8) | handle
}

/// `run.csv` becomes `run.{suffix}.csv`.
fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut extension = OsString::from(suffix);
    if let Some(own) = path.extension() {
        extension.push(".");
        extension.push(own);
    }
    path.with_extension(extension)
}

/// An apostrophe keeps a spreadsheet from running the cell as a formula.
fn push_tag(row: &mut Vec<u8>, tag: &str) {
    let end = (0..=tag.len().min(MAX_TAG)).rfind(|&end| tag.is_char_boundary(end)).unwrap_or(0);
    let tag = &tag[..end];
    let quoted = tag.contains([',', ';', '"', '\t', '\r', '\n']) || tag.trim() != tag;
    row.extend(quoted.then_some(b'"'));
    row.extend(tag.starts_with(['=', '+', '-', '@', '\'', '\t', '\r']).then_some(b'\''));
    for byte in tag.bytes() {
        row.extend((byte == b'"').then_some(b'"'));
        row.push(byte);
    }
    row.extend(quoted.then_some(b'"'));
}

fn flush_for_ever() {
    loop {
        std::thread::sleep(FLUSH_PERIOD);
        let recorders = RECORDERS.get().lock().clone();
        recorders.iter().for_each(|recorder| recorder.flush());
    }
}

/// Later exit handlers and other threads may still free blocks. A writer that is stuck, as on a pipe
/// that nobody reads, does not hold the exit up.
extern "C" fn flush_at_exit() {
    fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
        let mut backoff = Backoff::new(Duration::from_secs(2));
        loop {
            match mutex.try_lock() {
                None if backoff.pause() => {}
                outcome => return outcome,
            }
        }
    }
    let Some(recorders) = try_lock(RECORDERS.get()) else { return };
    for recorder in recorders.iter() {
        if let Some(mut state) = try_lock(&recorder.state) {
            state.threshold = 0;
            recorder.write_out(&mut state);
        }
    }
}
