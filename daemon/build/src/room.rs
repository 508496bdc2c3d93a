//! Whether this host has the disk and the memory for a build.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Mutex;

use bytesize::ByteSize;
use enginery_base::error::{Class, Error, Result};
use enginery_base::host;

/// For the database, logs and reference results.
const SPARE_BYTES: u64 = 64 << 20;

/// The disk space that running builds have been promised, by device.
#[derive(Default)]
pub struct Room(Mutex<HashMap<u64, u64>>);

pub struct Reservation<'a> {
    room: &'a Room,
    claims: Vec<(u64, u64)>,
}

impl Room {
    /// What the host lacks for writing these bytes into these folders.
    pub fn shortages(&self, needs: &[(&Path, u64)], memory: u64) -> Vec<String> {
        shortages(&mut self.0.lock().unwrap().clone(), needs, memory)
    }

    pub fn reserve(&self, needs: &[(&Path, u64)], memory: u64) -> Result<Reservation<'_>> {
        let mut promised = self.0.lock().unwrap();
        let mut after = promised.clone();
        let lacking = shortages(&mut after, needs, memory);
        if !lacking.is_empty() {
            let hint = "make room (`enginery gc`), or choose fewer bits, a lower `target.batch_size` or a shorter `target.sequence_length`";
            return Err(Error::new(Class::Wait, lacking.join("; "), hint));
        }
        let claims = after
            .iter()
            .map(|(device, bytes)| (*device, bytes - promised.get(device).unwrap_or(&0)))
            .collect();
        *promised = after;
        Ok(Reservation { room: self, claims })
    }
}

/// Adds the needs to `promised`.
fn shortages(promised: &mut HashMap<u64, u64>, needs: &[(&Path, u64)], memory: u64) -> Vec<String> {
    let mut lacking = Vec::new();
    for (path, bytes) in needs.iter().filter(|(_, bytes)| *bytes > 0) {
        let Some(disk) = host::disk(path) else { continue };
        let taken = promised.entry(disk.device).or_default();
        let free = disk.free.saturating_sub(*taken + SPARE_BYTES);
        if *bytes > free {
            lacking.push(format!(
                "{} needs {} of disk, but {} is free",
                path.display(),
                ByteSize(*bytes),
                ByteSize(free)
            ));
        }
        *taken += bytes;
    }
    let total = host::memory();
    if total > 0 && memory > total {
        lacking.push(format!(
            "the engine needs {} of memory, but this host has {}",
            ByteSize(memory),
            ByteSize(total)
        ));
    }
    lacking
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut promised = self.room.0.lock().unwrap();
        for (device, bytes) in &self.claims {
            promised.entry(*device).and_modify(|taken| *taken -= bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn space_is_promised_to_one_build_at_a_time() {
        let (room, here) = (Room::default(), Path::new("."));
        let needs = [(here, host::disk(here).unwrap().free / 3 * 2)];
        let first = room.reserve(&needs, 0).unwrap();
        assert_eq!(room.reserve(&needs, 0).err().unwrap().class, Class::Wait);
        drop(first);
        assert!(room.reserve(&needs, 0).is_ok());
    }
}
