//! Frees the disk of what no job needs. It needs no write to succeed, so it works on a full disk.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::Duration;
use std::{fmt, fs, io};

use enginery_base::engine_files::MANIFEST;
use enginery_base::error::{Error, Result};
use enginery_base::host::size;
use enginery_base::state::State;
use enginery_base::state::claims::{self, unclaimed};
use enginery_hub::Ledger;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::store::{BuildState, PinnedSpec, Recorded, Store};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Collected {
    /// If so, nothing was removed.
    pub dry_run: bool,
    pub removed: Vec<Item>,
    pub bytes: u64,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Item {
    pub kind: Kind,
    pub name: String,
    pub bytes: u64,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Engine,
    /// Weights that Enginery put into the Hub's cache.
    Download,
    Cache,
}

/// Removes what is not needed and has not been for the time `unused`.
pub async fn collect(state: &State, store: &Store, unused: Duration, dry_run: bool) -> Result<Collected> {
    let ledger = Ledger::new(state);
    let (engines, downloads) = (state.engine_names(), ledger.files());
    let names = || engines.iter().chain(downloads.iter().map(|file| &file.digest));
    // A claim that ends between the two questions has left a row by then.
    let before = needed(state, store).await?;
    let mut free: HashMap<&String, _> = names()
        .filter(|name| !before.contains(*name))
        .filter_map(|name| Some((name, unclaimed(state, name)?)))
        .collect();
    let needed = needed(state, store).await?;
    free.retain(|name, found| found.age >= unused && !needed.contains(*name));
    names().filter(|name| needed.contains(*name)).for_each(|name| claims::touch(state, name));

    let mut found = Collected { dry_run, ..Collected::default() };
    for name in engines.iter().filter(|name| free.contains_key(name)) {
        let folder = state.engine(name);
        found.add(Kind::Engine, name, size(&folder));
        if !dry_run {
            // The manifest goes first, so that what a crash leaves is no engine.
            let _ = fs::remove_file(folder.join(MANIFEST));
            tokio::fs::remove_dir_all(&folder).await.map_err(Error::io(&folder))?;
        }
    }
    for file in downloads.iter().filter(|file| free.contains_key(&file.digest)) {
        found.add(Kind::Download, &file.label, size(&file.blob));
        if !dry_run {
            ledger.remove(file)?;
        }
    }
    let results = old_files(&state.cache("reference"), unused, dry_run)
        .map_err(Error::io(&state.cache("reference")))?;
    if results > 0 {
        found.add(Kind::Cache, "reference-results", results);
    }
    for (name, bytes) in abandoned(&state.cache("calibration"), unused, dry_run) {
        found.add(Kind::Cache, &format!("calibration-{name}"), bytes);
    }
    if !dry_run {
        // What cannot go now goes at the next sweep.
        let _ = state.sweep();
        state.sweep_asides(downloads.iter().map(|file| file.repo().refs()).collect::<HashSet<_>>());
    }
    Ok(found)
}

/// Of each job: the folders of its release and of what `rollback` and `resume` would release, and the downloads from
/// which its spec and its release are built.
async fn needed(state: &State, store: &Store) -> Result<HashSet<String>> {
    let mut needed = HashSet::new();
    for Recorded { job, build, release, .. } in store.all_recorded().await? {
        let mut reports = Vec::new();
        let mut specs = vec![store.spec_of_job(job.id).await?];
        if let Some(build) = build.filter(|build| build.state == BuildState::Passed) {
            reports.extend(build.report);
        }
        if let Some((release, _)) = release {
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

/// Returns their size. A build reads such a file whole, and computes it again if it is gone.
fn old_files(folder: &Path, age: Duration, dry_run: bool) -> io::Result<u64> {
    let mut bytes = 0;
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let Ok(file) = entry.metadata() else { continue };
        if file.modified()?.elapsed().is_ok_and(|old| old >= age)
            && (dry_run || fs::remove_file(entry.path()).is_ok())
        {
            bytes += file.len();
        }
    }
    Ok(bytes)
}

/// Surveys, and the work of calibrations that were cut off, that no build has touched for this long.
fn abandoned(parent: &Path, age: Duration, dry_run: bool) -> Vec<(String, u64)> {
    let folders = fs::read_dir(parent).into_iter().flatten().flatten().filter_map(|entry| {
        let _lock = fs::File::open(entry.path()).ok().filter(|folder| folder.try_lock().is_ok())?;
        let mut files = walkdir::WalkDir::new(entry.path()).into_iter().flatten();
        let is_old = files.all(|file| {
            file.metadata()
                .ok()
                .and_then(|file| file.modified().ok()?.elapsed().ok())
                .is_some_and(|old| old >= age)
        });
        let found = (entry.file_name().to_string_lossy().into(), size(&entry.path()));
        (is_old && (dry_run || fs::remove_dir_all(entry.path()).is_ok())).then_some(found)
    });
    folders.collect()
}

impl Collected {
    fn add(&mut self, kind: Kind, name: &str, bytes: u64) {
        self.removed.push(Item { kind, name: name.into(), bytes });
        self.bytes += bytes;
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
