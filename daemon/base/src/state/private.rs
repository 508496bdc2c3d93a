//! Keeps weights, specs and logs from the host's other users, whatever the umask is.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use super::files::TEMPORARY_PREFIX;
use super::folder::StateFolder;
use crate::error::{Error, ErrorClass, Result};

/// The permission bits of the group and of all others.
const SHARED_BITS: u32 = 0o077;
const WORLD_READABLE_BIT: u32 = 0o004;

/// The folders and the files that Enginery puts at the top of a state folder.
const FOLDERS: [&str; 8] = ["engines", "cache", "git", "fetched", "staging", "sockets", "claims", "seats"];
const FILES: [&str; 6] =
    ["enginery.db", "enginery.db-wal", "enginery.db-shm", "replicas.key", "daemon.lock", "ballast"];

impl StateFolder {
    /// Creates the folder if it is missing, and removes other users' access to it.
    pub fn make_private(&self) -> Result<()> {
        // Some commands work without the folder, and the others report the cause at their first write.
        if create_folder(self.path()).is_err() {
            return Ok(());
        }
        for name in FOLDERS.into_iter().chain(FILES) {
            restrict_to_owner(&self.path().join(name))?;
        }
        if self.holds_only_enginery_files() && restrict_to_owner(self.path()).is_ok() {
            return Ok(());
        }
        // The folder itself must keep its mode, because it has other uses or is a volume that root owns. Its
        // subfolders are created now, so that they are private from the start.
        for name in FOLDERS {
            let _ = create_folder(&self.path().join(name));
        }
        Ok(())
    }

    /// Creates the database's file with a private mode, since SQLite would follow the umask. SQLite gives its other
    /// files the same mode.
    pub fn create_private_database(&self) -> Result<()> {
        let path = self.database();
        match fs::File::options().write(true).create_new(true).mode(0o600).open(&path) {
            Err(cause) if cause.kind() != ErrorKind::AlreadyExists => Err(Error::io(&path)(cause)),
            _ => Ok(()),
        }
    }

    fn holds_only_enginery_files(&self) -> bool {
        let Ok(entries) = fs::read_dir(self.path()) else { return false };
        entries.flatten().all(|entry| {
            let name = entry.file_name();
            let name = name.to_string_lossy();
            FOLDERS.contains(&&*name) || FILES.contains(&&*name) || name.starts_with(TEMPORARY_PREFIX)
        })
    }
}

/// Creates a folder that only its owner can open. A folder that exists keeps its mode. Missing parents
/// follow the umask, as they may get other uses.
pub fn create_folder(path: &Path) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Creates a temporary folder that only its owner can open.
pub fn temporary_folder() -> Result<tempfile::TempDir> {
    let folder = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir();
    folder.map_err(Error::io(&std::env::temp_dir()))
}

/// Whether the file exists and users outside the owner's group cannot read it.
pub fn is_private(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.permissions().mode() & WORLD_READABLE_BIT == 0)
}

/// Takes all permissions from the group and from others. A missing file is no error.
pub fn restrict_to_owner(path: &Path) -> Result<()> {
    let Ok(metadata) = path.metadata() else { return Ok(()) };
    let mode = metadata.permissions().mode();
    if mode & SHARED_BITS == 0 {
        return Ok(());
    }
    match fs::set_permissions(path, Permissions::from_mode(mode & !SHARED_BITS)) {
        Ok(()) => Ok(()),
        // A read-only disk gets no new data to protect. A file can also vanish meanwhile, as SQLite removes its log
        // when it closes.
        Err(cause) if matches!(cause.kind(), ErrorKind::ReadOnlyFilesystem | ErrorKind::NotFound) => Ok(()),
        Err(cause) => Err(Error::new(
            ErrorClass::Denied,
            format!("other users can open {}, and that cannot be changed: {cause}", path.display()),
            "run Enginery as the owner of that file, or choose a folder of your own",
        )),
    }
}
