//! Keeps two builds from working in one folder at the same time.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use enginery_base::error::{Error, Result};

/// Creates the folder, and waits until no other build works in it. The lock ends when the file is dropped.
pub fn lock_folder(folder: &Path) -> Result<File> {
    let inode = |metadata: io::Result<Metadata>| metadata.ok().map(|metadata| metadata.ino());
    loop {
        let lock = open_and_lock(folder).map_err(Error::io(folder))?;
        // The build that had the lock may have removed the folder. The lock is then on a deleted folder, and must be
        // taken again.
        if inode(lock.metadata()) == inode(folder.metadata()) {
            return Ok(lock);
        }
    }
}

fn open_and_lock(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder)?;
    let file = File::open(folder)?;
    file.lock()?;
    Ok(file)
}
