//! Which process has which device. A seat is a file's lock, so it is free again when its process ends, however that does.

use std::fs::File;
use std::path::Path;

use enginery_base::error::{Class, Error, Result};
use enginery_base::state::open_lock;
use enginery_model::digest;
use enginery_spec::Hardware;

/// Of one device, among engines that can share it.
const MAX_SHARERS: usize = 256;

pub struct Seats {
    /// Of the names that were offered.
    pub indexes: Vec<usize>,
    _locks: Vec<File>,
}

impl Seats {
    /// Takes the `count` devices that the fewest others have. Unless they can be `shared`, nobody else may have them.
    pub fn take(
        folder: &Path,
        hardware: Hardware,
        names: &[String],
        count: usize,
        shared: bool,
    ) -> Result<Self> {
        // Or two that start together could each get half of what they need.
        let turn = open_lock(&folder.join("turn"))?;
        turn.lock().map_err(Error::io(folder))?;
        let mut free = Vec::new();
        for (index, name) in names.iter().enumerate() {
            let stem = format!("{hardware}-{:.16}", digest::of_bytes(name.as_bytes()));
            let (mut own, mut others) = (None, 0);
            for path in (0..MAX_SHARERS).map(|seat| folder.join(format!("{stem}-{seat}"))) {
                if own.is_some() && !path.exists() {
                    break;
                }
                match Some(open_lock(&path)?).filter(|lock| lock.try_lock().is_ok()) {
                    Some(lock) => own = own.or(Some(lock)),
                    None => others += 1,
                }
            }
            free.extend(own.filter(|_| shared || others == 0).map(|lock| (others, index, lock)));
        }
        if free.len() < count {
            let message = format!(
                "it needs {count} {hardware} devices, but {} of {} are free",
                free.len(),
                names.len()
            );
            let hint =
                "free some: a release gives up its own with `serve: false`, or after `serve.idle_unload`";
            return Err(Error::new(Class::Wait, message, hint));
        }
        free.sort_by_key(|(others, index, _)| (*others, *index));
        free.truncate(count);
        free.sort_by_key(|(_, index, _)| *index);
        let (indexes, _locks) = free.into_iter().map(|(_, index, lock)| (index, lock)).unzip();
        Ok(Self { indexes, _locks })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_used_devices_are_taken_and_come_back() {
        let (folder, names) = (tempfile::tempdir().unwrap(), ["0", "1", "2"].map(String::from));
        let take = |count, shared| Seats::take(folder.path(), Hardware::Cuda, &names, count, shared);
        let (first, second) = (take(2, true).unwrap(), take(2, true).unwrap());
        assert_eq!((&first.indexes[..], &second.indexes[..]), (&[0, 1][..], &[0, 2][..]));
        drop(first);
        assert_eq!(take(2, false).err().unwrap().to_string(), "it needs 2 cuda devices, but 1 of 3 are free");
        assert_eq!(take(1, false).unwrap().indexes, [1]);
    }
}
