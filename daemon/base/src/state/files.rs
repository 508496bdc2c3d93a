//! Writes files so that a crash leaves no half of one, and opens lock files.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::error::{Error, Result};

/// The prefix of a temporary file's name. The file is locked while it is written, so that a cleanup spares it.
pub(super) const TEMPORARY_PREFIX: &str = ".aside-";

/// Opens a file that serves as a lock, without locking it. The file and its folder are created if they are missing.
pub fn open_lock_file(path: &Path) -> Result<File> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map_err(Error::io(parent))?;
    File::options().create(true).write(true).truncate(false).open(path).map_err(Error::io(path))
}

/// Replaces a file by a rename, so that readers see the old contents or the new, but never a part.
pub fn write_atomically(path: &Path, contents: &[u8]) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map_err(Error::io(parent))?;
    let mut temporary = tempfile::Builder::new()
        .prefix(TEMPORARY_PREFIX)
        // With this mode the umask decides the permissions, as for any new file.
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(parent)
        .map_err(Error::io(parent))?;
    // Not every file system has locks, so a failure to lock is ignored.
    let _ = temporary.as_file().try_lock();
    temporary.write_all(contents).map_err(Error::io(path))?;
    temporary.as_file().sync_all().map_err(Error::io(path))?;
    temporary.persist(path).map_err(|failure| Error::io(path)(failure.error))?;
    Ok(())
}

/// Flushes a file's contents, or the names in a folder, to the disk.
pub fn sync_to_disk(path: &Path) -> Result<()> {
    File::open(path).and_then(|file| file.sync_all()).map_err(Error::io(path))
}
