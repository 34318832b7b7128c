//! Files that appear whole or not at all, and never in place of the input.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Seek};
use std::path::{Path, PathBuf};

use same_file::Handle;

use crate::failure::Failure;

pub struct Output {
    /// As the user spelt it.
    name: PathBuf,
    /// The file to replace, with links followed. A pipe or a device has none, and is written to.
    target: Option<PathBuf>,
    /// It has no name, so a run that fails or is killed leaves nothing behind.
    spool: BufWriter<File>,
}

impl Output {
    /// Fails now, and not after a long replay, if `name` cannot be written. `input` may be `-`.
    pub fn new(name: &Path, input: &Path, other: Option<&Self>) -> Result<Self, Failure> {
        let open = || {
            let target = resolve(name)?;
            let spool = match &target {
                Some(target) if is_input(target, input) => return refuse("it is the trace itself"),
                Some(_) if other.is_some_and(|other| other.target == target) => {
                    return refuse("another option names the same file");
                }
                Some(target) => tempfile::tempfile_in(folder_of(target))?,
                None => tempfile::tempfile()?,
            };
            Ok(Self { name: name.into(), target, spool: BufWriter::with_capacity(1 << 16, spool) })
        };
        open().map_err(|error| Failure::Write { path: name.into(), error })
    }

    pub fn write(
        &mut self,
        write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
    ) -> Result<(), Failure> {
        write(&mut self.spool).map_err(|error| Failure::Write { path: self.name.clone(), error })
    }

    /// Puts the file in its place.
    pub fn commit(mut self) -> Result<(), Failure> {
        self.publish().map_err(|error| Failure::Write { path: self.name, error })
    }

    fn publish(&mut self) -> io::Result<()> {
        self.spool.rewind()?;
        let spool = self.spool.get_mut();
        let Some(target) = &self.target else {
            return io::copy(spool, &mut File::options().write(true).open(&self.name)?).map(drop);
        };
        // Made as any new file is, since `tempfile`'s own are for their owner only.
        let mut copy =
            tempfile::Builder::new().make_in(folder_of(target), |path| File::create_new(path))?;
        if let Ok(old) = fs::metadata(target) {
            copy.as_file().set_permissions(old.permissions())?;
        }
        io::copy(spool, copy.as_file_mut())?;
        copy.as_file().sync_all()?;
        copy.persist(target)?;
        Ok(())
    }
}

fn refuse<T>(why: &str) -> io::Result<T> {
    Err(io::Error::other(why))
}

fn resolve(name: &Path) -> io::Result<Option<PathBuf>> {
    if name == Path::new("-") {
        return refuse("standard output carries the summary; name a file");
    }
    match fs::metadata(name) {
        Ok(found) if found.is_dir() => Err(ErrorKind::IsADirectory.into()),
        Ok(found) if !found.is_file() => Ok(None),
        Ok(found) if found.permissions().readonly() => refuse("it is read-only"),
        Ok(_) => name.canonicalize().map(Some),
        Err(error) => match name.file_name() {
            Some(file) if error.kind() == ErrorKind::NotFound && !ends_with_separator(name) => {
                Ok(Some(folder_of(name).canonicalize()?.join(file)))
            }
            _ => Err(error),
        },
    }
}

fn ends_with_separator(path: &Path) -> bool {
    path.to_string_lossy().ends_with(std::path::is_separator)
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn is_input(target: &Path, input: &Path) -> bool {
    let input = match input {
        _ if input == Path::new("-") => Handle::stdin(),
        _ if input.is_file() => Handle::from_path(input),
        // Opening a named pipe again could wait for ever.
        _ => return false,
    };
    input.is_ok_and(|input| Handle::from_path(target).is_ok_and(|target| target == input))
}
