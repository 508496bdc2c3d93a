//! Checks that this host has the disk and the memory for a build, and reserves the disk.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use bytesize::ByteSize;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::host;
use enginery_plan::{Plan, PlanInput, PlannedKind};

/// This much stays free for the database, the logs and the reference's results.
const SPARE_BYTES: u64 = 64 << 20;

/// Bytes by the device number of a file system.
type BytesByDisk = HashMap<u64, u64>;

pub struct Capacity {
    hub_cache: PathBuf,
    state_folder: PathBuf,
    /// The disk space that running builds have reserved.
    reserved: Mutex<BytesByDisk>,
}

/// What a build will write.
#[derive(Clone, Copy)]
pub struct DiskNeeds {
    pub hub_cache_bytes: u64,
    pub state_bytes: u64,
}

/// Disk space that is released when this is dropped.
pub struct Reservation<'a> {
    capacity: &'a Capacity,
    bytes: BytesByDisk,
}

impl Capacity {
    pub fn new(hub_cache: &Path, state_folder: &Path) -> Self {
        Self { hub_cache: hub_cache.into(), state_folder: state_folder.into(), reserved: Mutex::default() }
    }

    /// Describes what the host lacks to build and serve the plan, without reserving anything.
    pub fn shortages(&self, input: &PlanInput, plan: &Plan) -> Vec<String> {
        let reserved = self.reserved.lock().unwrap().clone();
        let (_, shortages) =
            self.assess(&reserved, DiskNeeds::for_build(input, plan), plan.memory.peak_bytes());
        shortages
    }

    pub fn reserve(&self, needs: DiskNeeds, memory_bytes: u64) -> Result<Reservation<'_>> {
        let mut reserved = self.reserved.lock().unwrap();
        let (bytes, shortages) = self.assess(&reserved, needs, memory_bytes);
        if !shortages.is_empty() {
            let hint = "make room (`enginery gc`), or choose fewer bits, a lower `target.batch_size` \
                or a shorter `target.sequence_length`";
            return Err(Error::new(ErrorClass::Wait, shortages.join("; "), hint));
        }
        for (disk, bytes) in &bytes {
            *reserved.entry(*disk).or_default() += bytes;
        }
        Ok(Reservation { capacity: self, bytes })
    }

    /// Returns what the needs take of each disk, and what the host lacks for them.
    fn assess(
        &self,
        reserved: &BytesByDisk,
        needs: DiskNeeds,
        memory_bytes: u64,
    ) -> (BytesByDisk, Vec<String>) {
        let mut needed = BytesByDisk::new();
        let mut shortages = Vec::new();
        for (folder, bytes) in
            [(&self.hub_cache, needs.hub_cache_bytes), (&self.state_folder, needs.state_bytes)]
        {
            if bytes == 0 {
                continue;
            }
            let Some(disk) = host::disk(folder) else { continue };
            let needed_on_disk = needed.entry(disk.device).or_default();
            let reserved_on_disk = reserved.get(&disk.device).copied().unwrap_or(0);
            let free = disk.free.saturating_sub(reserved_on_disk + *needed_on_disk + SPARE_BYTES);
            if bytes > free {
                let (bytes, free) = (ByteSize(bytes), ByteSize(free));
                shortages.push(format!("{} needs {bytes} of disk, but {free} is free", folder.display()));
            }
            *needed_on_disk += bytes;
        }
        // The host's memory is given as zero where it is unknown.
        let host_bytes = host::total_memory();
        if host_bytes > 0 && memory_bytes > host_bytes {
            shortages.push(format!(
                "the engine needs {} of memory, but this host has {}",
                ByteSize(memory_bytes),
                ByteSize(host_bytes)
            ));
        }
        (needed, shortages)
    }
}

impl DiskNeeds {
    pub fn for_build(input: &PlanInput, plan: &Plan) -> Self {
        let calibration_bytes = plan.calibration.as_ref().map_or(0, |calibration| calibration.disk_bytes);
        let tool_bytes = match &plan.kind {
            PlannedKind::Export(export) if export.summary.tool.is_some() => {
                export.tool_needs.map_or(0, |needs| needs.disk_bytes)
            }
            PlannedKind::Export(_) | PlannedKind::Embedded => 0,
        };
        Self {
            hub_cache_bytes: if uses_hub_cache(input) { plan.download.missing_bytes } else { 0 },
            state_bytes: plan.contents.bytes + calibration_bytes + tool_bytes,
        }
    }

    pub fn for_fetch(input: &PlanInput, plan: &Plan) -> Self {
        let needs = Self::for_build(input, plan);
        if uses_hub_cache(input) { Self { state_bytes: 0, ..needs } } else { needs }
    }
}

/// A prebuilt engine from a store or a folder is copied straight into the state folder.
fn uses_hub_cache(input: &PlanInput) -> bool {
    match input {
        PlanInput::Sources(_) => true,
        PlanInput::Prebuilt(prebuilt) => prebuilt.hub_pin.is_some(),
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut reserved = self.capacity.reserved.lock().unwrap();
        for (disk, bytes) in &self.bytes {
            reserved.entry(*disk).and_modify(|total| *total -= bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn two_thirds_of_the_disk() -> (Capacity, u64) {
        let folder = Path::new(".");
        (Capacity::new(folder, folder), host::disk(folder).unwrap().free / 3 * 2)
    }

    #[test]
    fn space_is_reserved_for_one_build_at_a_time() {
        let (capacity, state_bytes) = two_thirds_of_the_disk();
        let needs = DiskNeeds { hub_cache_bytes: 0, state_bytes };
        let first = capacity.reserve(needs, 0).unwrap();
        assert_eq!(capacity.reserve(needs, 0).err().unwrap().class, ErrorClass::Wait);
        drop(first);
        assert!(capacity.reserve(needs, 0).is_ok());
    }

    #[test]
    fn a_download_and_an_engine_on_one_disk_add_up() {
        let (capacity, bytes) = two_thirds_of_the_disk();
        assert!(capacity.reserve(DiskNeeds { hub_cache_bytes: bytes, state_bytes: bytes }, 0).is_err());
    }
}
