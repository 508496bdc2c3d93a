//! Shares a host's devices out among processes.
//!
//! A process leases a device by locking one of that device's lock files. The kernel ends the lock with the process,
//! however that ends.

use std::fs::File;
use std::path::Path;

use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::open_lock_file;
use enginery_model::{counted, digest};
use enginery_spec::Hardware;

/// How many processes can share one device.
const MAX_SHARERS: usize = 256;

#[derive(Clone, Copy, PartialEq)]
pub enum Sharing {
    /// The devices may already be leased by others. The embedded runtime takes only the memory that it needs.
    Shared,
    /// Only unused devices will do. A vendor's server takes nearly all of a device's memory.
    Exclusive,
}

/// A claim on some devices, which lasts until it is dropped.
pub struct DeviceLease {
    /// The places of the leased devices among the names that were offered, in ascending order.
    pub indexes: Vec<usize>,
    _locks: Vec<File>,
}

/// A device on which this process holds a lock for now.
struct Candidate {
    index: usize,
    other_users: usize,
    lock: File,
}

impl DeviceLease {
    /// Leases the `count` devices among `names` that have the fewest users. `folder` holds the lock files.
    pub fn take(
        folder: &Path,
        hardware: Hardware,
        names: &[String],
        count: usize,
        sharing: Sharing,
    ) -> Result<Self> {
        // Without this lock, two processes that start together could each get half of what they need.
        let choosing = open_lock_file(&folder.join("turn"))?;
        choosing.lock().map_err(Error::io(folder))?;

        let mut candidates = Vec::new();
        for (index, name) in names.iter().enumerate() {
            let file_prefix = format!("{hardware}-{:.16}", digest::of_bytes(name.as_bytes()));
            if let Some(candidate) = lock_device(folder, &file_prefix, index)?
                && (sharing == Sharing::Shared || candidate.other_users == 0)
            {
                candidates.push(candidate);
            }
        }
        if candidates.len() < count {
            return Err(Error::new(
                ErrorClass::Wait,
                format!(
                    "it needs {}, but {} of {} are free",
                    counted(count, &format!("{hardware} device")),
                    candidates.len(),
                    names.len()
                ),
                "free some: a release gives up its own with `serve: false`, or after `serve.idle_unload`",
            ));
        }
        candidates.sort_by_key(|candidate| (candidate.other_users, candidate.index));
        candidates.truncate(count);
        candidates.sort_by_key(|candidate| candidate.index);
        Ok(Self {
            indexes: candidates.iter().map(|candidate| candidate.index).collect(),
            _locks: candidates.into_iter().map(|candidate| candidate.lock).collect(),
        })
    }
}

/// Locks the first free lock file of a device, and counts those that others hold. Returns `None` if all are held.
fn lock_device(folder: &Path, file_prefix: &str, index: usize) -> Result<Option<Candidate>> {
    let mut held_lock = None;
    let mut other_users = 0;
    for slot in 0..MAX_SHARERS {
        let path = folder.join(format!("{file_prefix}-{slot}"));
        // The files are created in order, so nobody holds one past the first that is missing.
        if held_lock.is_some() && !path.exists() {
            break;
        }
        let file = open_lock_file(&path)?;
        if file.try_lock().is_err() {
            other_users += 1;
        } else if held_lock.is_none() {
            held_lock = Some(file);
        }
    }
    Ok(held_lock.map(|lock| Candidate { index, other_users, lock }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_used_devices_are_taken_and_come_back() {
        let folder = tempfile::tempdir().unwrap();
        let names = ["0", "1", "2"].map(String::from);
        let take = |count, sharing| DeviceLease::take(folder.path(), Hardware::Cuda, &names, count, sharing);
        let first = take(2, Sharing::Shared).unwrap();
        let second = take(2, Sharing::Shared).unwrap();
        assert_eq!(first.indexes, [0, 1]);
        assert_eq!(second.indexes, [0, 2]);

        drop(first);
        let refusal = take(2, Sharing::Exclusive).err().unwrap();
        assert_eq!(refusal.to_string(), "it needs 2 cuda devices, but 1 of 3 are free");
        assert_eq!(take(1, Sharing::Exclusive).unwrap().indexes, [1]);
    }
}
