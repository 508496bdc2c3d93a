//! Garbage collection: removes the engines, downloads and caches that no job needs. It needs no write to succeed, so
//! it works on a full disk.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs, io};

use enginery_base::engine_files::MANIFEST;
use enginery_base::error::{Error, Result};
use enginery_base::host::total_file_size;
use enginery_base::state::StateFolder;
use enginery_base::state::claims::{self, lock_if_unclaimed};
use enginery_hub::DownloadLedger;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::store::{BuildState, CurrentRelease, JobRows, PinnedSpec, Store};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Collected")]
pub struct GcReport {
    /// If this is true, the items were only listed.
    pub dry_run: bool,
    pub removed: Vec<RemovedItem>,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Item")]
pub struct RemovedItem {
    pub kind: ItemKind,
    pub name: String,
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Kind")]
pub enum ItemKind {
    Engine,
    /// Weights that Enginery put into the Hub's cache.
    Download,
    Cache,
}

/// Removes what is not needed, and has not been for at least `min_age`.
pub async fn collect_garbage(
    state: &StateFolder,
    store: &Store,
    min_age: Duration,
    dry_run: bool,
) -> Result<GcReport> {
    let ledger = DownloadLedger::new(state);
    let engines = state.engine_names();
    let downloads = ledger.removable_files();
    let names: Vec<&String> = engines.iter().chain(downloads.iter().map(|file| &file.digest)).collect();

    // The database is read both before and after the claims are checked. A build that gives up its claim in between has
    // recorded its engine by the second reading.
    let needed_before = needed_names(state, store).await?;
    let mut garbage = HashMap::new();
    for &name in &names {
        if !needed_before.contains(name)
            && let Some(guard) = lock_if_unclaimed(state, name)
        {
            garbage.insert(name, guard);
        }
    }
    let needed = needed_names(state, store).await?;
    garbage.retain(|name, guard| guard.age >= min_age && !needed.contains(*name));
    // A file's age counts from when it was last needed.
    for &name in &names {
        if needed.contains(name) {
            claims::touch(state, name);
        }
    }

    let mut collected = GcReport { dry_run, ..GcReport::default() };
    for name in engines.iter().filter(|name| garbage.contains_key(name)) {
        let folder = state.engine(name);
        collected.add(ItemKind::Engine, name, total_file_size(&folder));
        if !dry_run {
            // The manifest goes first, so that what a crash leaves behind is not taken for an engine.
            let _ = fs::remove_file(folder.join(MANIFEST));
            tokio::fs::remove_dir_all(&folder).await.map_err(Error::io(&folder))?;
        }
    }
    for file in downloads.iter().filter(|file| garbage.contains_key(&file.digest)) {
        collected.add(ItemKind::Download, &file.label, total_file_size(&file.blob));
        if !dry_run {
            ledger.remove(file)?;
        }
    }
    collect_caches(state, min_age, &mut collected)?;
    if !dry_run {
        // Whatever cannot be removed now is removed by the next sweep.
        let _ = state.clean_staging();
        state.clean_temporary_files(downloads.iter().map(|file| file.repo().refs()).collect::<HashSet<_>>());
    }
    Ok(collected)
}

/// Returns the ids of the engines, and the digests of the downloads, that some job needs. A job needs its release,
/// what `rollback` and `resume` would release, and the downloads that its spec and its release are built from.
async fn needed_names(state: &StateFolder, store: &Store) -> Result<HashSet<String>> {
    let mut needed = HashSet::new();
    for JobRows { job, build, release, .. } in store.all_job_rows().await? {
        let mut reports = Vec::new();
        let mut specs = vec![store.spec_of_job(job.id).await?];
        if let Some(build) = build.filter(|build| build.state == BuildState::Passed) {
            reports.extend(build.report);
        }
        if let Some(CurrentRelease { release, .. }) = release {
            let past = store.past_releases(job.id, state).await?;
            reports.extend(job.rollback_target(&release, &past).map(|target| target.release.report.clone()));
            specs.push(store.spec_of_build(release.build).await?);
            reports.push(release.report);
        }
        needed.extend(reports.iter().flat_map(|report| report.folders().cloned()));
        needed.extend(specs.iter().flatten().flat_map(PinnedSpec::downloads));
    }
    Ok(needed)
}

fn collect_caches(state: &StateFolder, min_age: Duration, collected: &mut GcReport) -> Result<()> {
    let references = state.cache("reference");
    let bytes = remove_old_files(&references, min_age, collected.dry_run).map_err(Error::io(&references))?;
    if bytes > 0 {
        collected.add(ItemKind::Cache, "reference-results", bytes);
    }
    // These folders hold sensitivity analyses, and the work of calibrations that were cut off.
    for entry in entries_of(&state.cache("calibration")) {
        if let Some(bytes) = remove_abandoned_folder(&entry.path(), min_age, collected.dry_run) {
            let name = format!("calibration-{}", entry.file_name().to_string_lossy());
            collected.add(ItemKind::Cache, &name, bytes);
        }
    }
    Ok(())
}

/// Returns the entries that can be read. A missing folder has none.
fn entries_of(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// Removes a folder's old files, and returns their size. This needs no lock, because a build reads such a file whole,
/// and computes it again if it is gone.
fn remove_old_files(folder: &Path, min_age: Duration, dry_run: bool) -> io::Result<u64> {
    let mut bytes = 0;
    for entry in entries_of(folder) {
        let Ok(metadata) = entry.metadata() else { continue };
        let is_old = metadata.modified()?.elapsed().is_ok_and(|age| age >= min_age);
        if is_old && (dry_run || fs::remove_file(entry.path()).is_ok()) {
            bytes += metadata.len();
        }
    }
    Ok(bytes)
}

/// Removes a folder that no build has locked, and in which all files are old. Returns its size if so.
fn remove_abandoned_folder(folder: &Path, min_age: Duration, dry_run: bool) -> Option<u64> {
    let lock = fs::File::open(folder).ok()?;
    lock.try_lock().ok()?;
    for entry in walkdir::WalkDir::new(folder).into_iter().flatten() {
        let age = entry.metadata().ok()?.modified().ok()?.elapsed().ok()?;
        if age < min_age {
            return None;
        }
    }
    let bytes = total_file_size(folder);
    if !dry_run {
        fs::remove_dir_all(folder).ok()?;
    }
    Some(bytes)
}

impl GcReport {
    fn add(&mut self, kind: ItemKind, name: &str, bytes: u64) {
        self.removed.push(RemovedItem { kind, name: name.into(), bytes });
        self.bytes += bytes;
    }
}

impl fmt::Display for ItemKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
