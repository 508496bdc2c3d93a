//! One reading of all the specs in a folder.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use enginery_model::Problem;
use enginery_spec::{Selector, SpecDocument};
use walkdir::WalkDir;

use super::known::KnownJob;

const MAX_DEPTH: usize = 16;
const MAX_ENTRIES: usize = 100_000;

/// What one reading has found. Files are named by their paths within the folder, and the folder itself is `""`.
#[derive(Debug, Default)]
pub struct SourceSnapshot {
    pub files: BTreeMap<String, Vec<SpecDocument>>,
    /// Files and folders that could not be read. The jobs that came from them are left as they are.
    pub unreadable: BTreeMap<String, Problem>,
    /// Files that were still changing. Their jobs are left as they are too.
    pub changing_files: BTreeSet<String>,
    /// The jobs that those files seem to define. A job may be moving there from another file.
    pub changing_jobs: BTreeSet<String>,
    /// The folders in which a change could matter.
    pub folders: BTreeSet<PathBuf>,
    /// The git commit that was read, if the source is a repository.
    pub commit: Option<String>,
    /// Problems that belong to no job, such as those of broken specs that may be meant for another daemon.
    pub stray_problems: Vec<Problem>,
}

impl SourceSnapshot {
    /// Reads the specs in the folder `root`. This blocks.
    pub fn read(root: &Path) -> Self {
        Self::walk(root, None)
    }

    /// Reads the specs in `root`, which lies in the canonical path `checkout`. No link may lead out of the checkout.
    /// This blocks.
    pub fn read_checkout(root: &Path, checkout: &Path) -> Self {
        // Git has no empty folders, so the folder disappears with its last spec.
        if root.symlink_metadata().is_err() {
            let message =
                format!("the commit has no folder {}", root.strip_prefix(checkout).unwrap_or(root).display());
            return Self {
                stray_problems: vec![Problem::new(message, "check --path, or commit a spec there")],
                ..Self::default()
            };
        }
        Self::walk(root, Some(checkout))
    }

    /// Returns a reading that says nothing about any job.
    pub fn unreadable(problem: Problem) -> Self {
        Self { unreadable: [(String::new(), problem)].into(), ..Self::default() }
    }

    fn walk(root: &Path, checkout: Option<&Path>) -> Self {
        let mut snapshot = Self::default();
        let relative_name =
            |path: &Path| path.strip_prefix(root).unwrap_or(path).to_string_lossy().into_owned();
        let unreadable = |path: &Path, cause: &dyn Display| {
            let hint = "check the path and its permissions; no job is removed while it cannot be read";
            let shown = checkout.and_then(|checkout| path.strip_prefix(checkout).ok()).unwrap_or(path);
            (relative_name(path), Problem::new(format!("{}: {cause}", shown.display()), hint))
        };
        let walk = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
        let mut walk = walk.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.path()));
        let mut entry_count = 0;
        while let Some(entry) = walk.next() {
            entry_count += 1;
            if entry_count > MAX_ENTRIES {
                let cause = format!("the folder holds more than the limit of {MAX_ENTRIES} files");
                return Self { unreadable: [unreadable(root, &cause)].into(), ..Self::default() };
            }
            let entry = match entry {
                Ok(entry) => entry,
                Err(error) if is_harmless(&error) => continue,
                Err(error) => {
                    let cause = error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
                    snapshot.unreadable.extend([unreadable(error.path().unwrap_or(root), &cause)]);
                    continue;
                }
            };
            let path = entry.path();
            let is_root = entry.depth() == 0;
            let is_folder = entry.file_type().is_dir();
            let refusal = if (is_root || entry.path_is_symlink())
                && enginery_spec::require_inside_commit(path, checkout).is_err()
            {
                Some("the link leaves the commit".into())
            } else if is_folder && entry.depth() > MAX_DEPTH {
                Some(format!("folders are nested deeper than the limit of {MAX_DEPTH}"))
            } else if is_root && !is_folder {
                Some("this is not a folder".into())
            } else {
                None
            };
            if let Some(cause) = refusal {
                snapshot.unreadable.extend([unreadable(path, &cause)]);
                if is_folder {
                    walk.skip_current_dir();
                }
            } else if is_folder {
                snapshot.folders.insert(path.to_owned());
            } else if is_spec(path) {
                snapshot.read_file(path, relative_name(path), checkout);
            }
        }
        snapshot
    }

    fn read_file(&mut self, path: &Path, name: String, checkout: Option<&Path>) {
        let documents = enginery_spec::read_spec_file(path, &name, checkout);
        let inputs = documents.iter().flat_map(|document| &document.inputs).map(PathBuf::as_path);
        for input in inputs.chain([path]) {
            self.add_folders_of(input);
            // If the path is a link, an edit shows in the target's folder, so that folder is watched too.
            if let Ok(target) = input.canonicalize() {
                self.add_folders_of(&target);
            }
        }
        self.files.insert(name, documents);
    }

    /// Notes the folders in which a change to `path` shows: the nearest one above it that exists, and `path` itself if
    /// it is a folder.
    fn add_folders_of(&mut self, path: &Path) {
        if let Some(parent) = path.ancestors().skip(1).find(|ancestor| ancestor.is_dir()) {
            self.folders.insert(parent.to_owned());
        }
        if path.is_dir() {
            self.folders.insert(path.to_owned());
        }
    }

    /// Keeps only the files on which an `earlier` reading agrees. The others may be half written.
    pub fn confirmed_by(mut self, earlier: &Self) -> Self {
        let names = self.files.keys().chain(earlier.files.keys());
        let changed = names.filter(|name| self.files.get(*name) != earlier.files.get(*name));
        self.changing_files = changed.cloned().collect();
        for (file, documents) in self.files.extract_if(.., |name, _| self.changing_files.contains(name)) {
            for document in documents {
                self.changing_jobs
                    .insert(document.name.unwrap_or_else(|| enginery_spec::default_job_name(&file)));
            }
        }
        // The earlier reading cannot confirm that anything is gone from a place that it could not read.
        for name in earlier.unreadable.keys() {
            if !self.unreadable.contains_key(name) {
                self.changing_files.insert(name.clone());
            }
        }
        self
    }

    /// Keeps only the specs that every selector matches. A broken spec whose labels cannot be read is kept if its
    /// file had a job, so that the job is not removed.
    pub fn select(mut self, selectors: &[Selector], known: &[KnownJob]) -> Self {
        if selectors.is_empty() {
            return self;
        }
        for (file, documents) in &mut self.files {
            documents.retain(|document| match &document.labels {
                Some(labels) => selectors.iter().all(|selector| selector.matches(labels)),
                None if known.iter().any(|job| job.file == *file) => true,
                None => {
                    self.stray_problems.extend(document.job.clone().err().unwrap_or_default());
                    false
                }
            });
        }
        self
    }

    /// Whether no file was still changing.
    pub fn is_stable(&self) -> bool {
        self.changing_files.is_empty()
    }

    /// Whether this reading says nothing about the job, because its file is unreadable or still changing.
    pub fn is_inconclusive_for(&self, job: &KnownJob) -> bool {
        self.read_failure(&job.file).is_some()
            || self.changing_files.iter().any(|path| Path::new(&job.file).starts_with(path))
            || self.changing_jobs.contains(&job.name)
    }

    /// Returns why a file, or a folder above it, cannot be read.
    pub fn read_failure(&self, file: &str) -> Option<&Problem> {
        self.unreadable.iter().find(|(path, _)| Path::new(file).starts_with(path)).map(|(_, problem)| problem)
    }
}

/// Whether the error can be ignored. A link back to a folder above leads to nothing new, and editors lock files with
/// hidden, dangling links.
fn is_harmless(error: &walkdir::Error) -> bool {
    error.loop_ancestor().is_some() || (error.depth() > 0 && error.path().is_some_and(is_hidden))
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(['.', '_', '#', '~']))
}

fn is_spec(path: &Path) -> bool {
    path.extension().is_some_and(|extension| {
        extension.eq_ignore_ascii_case("yaml") || extension.eq_ignore_ascii_case("yml")
    })
}
