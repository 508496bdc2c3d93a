//! The folders for replicas' Unix sockets. A replica checks no key, so only the daemon's user may enter them.

use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;

use enginery_base::error::{Error, Result};
use enginery_base::state::StateFolder;
use tempfile::TempDir;

pub const SOCKET_NAME: &str = "socket";
/// A socket's whole path may have only 104 bytes on macOS.
const MAX_PARENT_PATH_BYTES: usize = 75;

/// Creates a private folder for one socket, in the state folder if that is possible.
pub fn create_socket_folder(state: &StateFolder) -> Result<TempDir> {
    let preferred = state.sockets();
    if preferred.as_os_str().len() <= MAX_PARENT_PATH_BYTES
        && let Ok(folder) = create_private_folder_in(&preferred)
    {
        return Ok(folder);
    }
    match create_private_folder_in(Path::new("/tmp")) {
        Ok(folder) => Ok(folder),
        // A folder takes a block, which a full disk does not have. This last place is in memory.
        Err(error) => create_private_folder_in(Path::new("/dev/shm")).map_err(|_| error),
    }
}

fn create_private_folder_in(parent: &Path) -> Result<TempDir> {
    DirBuilder::new().recursive(true).mode(0o700).create(parent).map_err(Error::io(parent))?;
    tempfile::Builder::new()
        .prefix("enginery")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(parent)
        .map_err(Error::io(parent))
}

/// Removes the sockets that killed replicas have left.
pub fn sweep_sockets(state: &StateFolder) {
    let Ok(entries) = fs::read_dir(state.sockets()) else {
        return;
    };
    for entry in entries.flatten() {
        let connection = UnixStream::connect(entry.path().join(SOCKET_NAME));
        if connection.is_err_and(|cause| cause.kind() == ErrorKind::ConnectionRefused) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
