use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use enginery_model::Problem;
use enginery_spec::{Document, Selector};
use walkdir::WalkDir;

use super::Known;

const MAX_DEPTH: usize = 16;
const MAX_ENTRIES: usize = 100_000;

/// One reading of the folder. Files go by their path within it.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub files: BTreeMap<String, Vec<Document>>,
    /// Files and folders that could not be read. The jobs that came from them are left as they are.
    pub unreadable: BTreeMap<String, Problem>,
    /// Files that were still changing. Their jobs are left as they are too.
    pub unsettled: BTreeSet<String>,
    /// The jobs that those files seem to define: one may be moving there.
    pub unsettled_jobs: BTreeSet<String>,
    /// The folders in which a change could matter.
    pub folders: BTreeSet<PathBuf>,
    pub commit: Option<String>,
    /// Of broken specs that may be meant for another daemon.
    pub stray: Vec<Problem>,
}

impl Snapshot {
    /// Blocking.
    pub fn read(root: &Path) -> Self {
        Self::walk(root, None)
    }

    /// Blocking. `files` holds a commit, and is canonical.
    pub fn of_commit(root: &Path, files: &Path) -> Self {
        // Git has no empty folders, so this is how the last spec goes.
        if root.symlink_metadata().is_err() {
            let message =
                format!("the commit has no folder {}", root.strip_prefix(files).unwrap_or(root).display());
            return Self {
                stray: vec![Problem::new(message, "check --path, or commit a spec there")],
                ..Self::default()
            };
        }
        Self::walk(root, Some(files))
    }

    /// A reading that says nothing of any job.
    pub fn unreadable(problem: Problem) -> Self {
        Self { unreadable: [(String::new(), problem)].into(), ..Self::default() }
    }

    fn walk(root: &Path, commit: Option<&Path>) -> Self {
        let mut snapshot = Self::default();
        let label = |path: &Path| path.strip_prefix(root).unwrap_or(path).to_string_lossy().into_owned();
        let unreadable = |path: &Path, cause: &dyn std::fmt::Display| {
            let hint = "check the path and its permissions; no job is removed while it cannot be read";
            let shown = commit.and_then(|commit| path.strip_prefix(commit).ok()).unwrap_or(path);
            (label(path), Problem::new(format!("{}: {cause}", shown.display()), hint))
        };
        let walk = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
        let mut walk = walk.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.path()));
        let mut seen = 0;
        while let Some(entry) = walk.next() {
            seen += 1;
            if seen > MAX_ENTRIES {
                let cause = format!("the folder holds more than the limit of {MAX_ENTRIES} files");
                return Self { unreadable: [unreadable(root, &cause)].into(), ..Self::default() };
            }
            match entry {
                Ok(entry)
                    if (entry.path_is_symlink() || entry.depth() == 0)
                        && enginery_spec::confine(entry.path(), commit).is_err() =>
                {
                    snapshot.unreadable.extend([unreadable(entry.path(), &"the link leaves the commit")]);
                    if entry.file_type().is_dir() {
                        walk.skip_current_dir();
                    }
                }
                Ok(entry) if entry.file_type().is_dir() && entry.depth() > MAX_DEPTH => {
                    let cause = format!("folders are nested deeper than the limit of {MAX_DEPTH}");
                    snapshot.unreadable.extend([unreadable(entry.path(), &cause)]);
                    walk.skip_current_dir();
                }
                Ok(entry) if entry.file_type().is_dir() => _ = snapshot.folders.insert(entry.into_path()),
                Ok(entry) if entry.depth() == 0 => {
                    snapshot.unreadable.extend([unreadable(root, &"this is not a folder")])
                }
                Ok(entry) if is_spec(entry.path()) => snapshot.add(entry.path(), label(entry.path()), commit),
                Ok(_) => {}
                // A link back to a folder above leads to nothing new; editors lock files with dangling links.
                Err(error) if error.loop_ancestor().is_some() => {}
                Err(error) if error.depth() > 0 && error.path().is_some_and(is_hidden) => {}
                Err(error) => {
                    let cause = error.io_error().map_or_else(|| error.to_string(), ToString::to_string);
                    snapshot.unreadable.extend([unreadable(error.path().unwrap_or(root), &cause)]);
                }
            }
        }
        snapshot
    }

    fn add(&mut self, path: &Path, label: String, commit: Option<&Path>) {
        let documents = enginery_spec::read(path, &label, commit);
        for input in
            documents.iter().flat_map(|document| &document.inputs).map(PathBuf::as_path).chain([path])
        {
            // Behind a link, the file changes in another folder than the link does.
            for path in [input.to_owned()].into_iter().chain(input.canonicalize()) {
                self.folders.extend(path.ancestors().skip(1).find(|path| path.is_dir()).map(Path::to_owned));
                self.folders.extend(path.is_dir().then_some(path));
            }
        }
        self.files.insert(label, documents);
    }

    /// This reading, as far as an `earlier` one agrees with it: a file may be half written.
    pub fn confirmed_by(mut self, earlier: &Self) -> Self {
        let names = self.files.keys().chain(earlier.files.keys());
        let changed = names.filter(|name| self.files.get(*name) != earlier.files.get(*name));
        self.unsettled = changed.cloned().collect();
        for (file, documents) in self.files.extract_if(.., |name, _| self.unsettled.contains(name)) {
            let names = documents
                .into_iter()
                .map(|document| document.name.unwrap_or_else(|| enginery_spec::default_name(&file)));
            self.unsettled_jobs.extend(names);
        }
        // What the earlier reading could not see, it did not confirm as gone.
        self.unsettled
            .extend(earlier.unreadable.keys().filter(|name| !self.unreadable.contains_key(*name)).cloned());
        self
    }

    /// Only the specs that every selector matches. A broken one that hides its labels still holds
    /// the jobs that its file had.
    pub fn select(mut self, selectors: &[Selector], known: &[Known]) -> Self {
        for (file, documents) in self.files.iter_mut().filter(|_| !selectors.is_empty()) {
            documents.retain(|document| match &document.labels {
                Some(labels) => selectors.iter().all(|selector| selector.matches(labels)),
                None if known.iter().any(|job| job.file == *file) => true,
                None => {
                    self.stray.extend(document.job.clone().err().unwrap_or_default());
                    false
                }
            });
        }
        self
    }

    pub fn is_settled(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// Whether this reading says nothing of a job.
    pub fn is_silent_on(&self, job: &Known) -> bool {
        self.failure(&job.file).is_some()
            || self.unsettled.iter().any(|path| Path::new(&job.file).starts_with(path))
            || self.unsettled_jobs.contains(&job.name)
    }

    /// Why a file, or a folder above it, cannot be read. The folder itself is `""`.
    pub fn failure(&self, file: &str) -> Option<&Problem> {
        self.unreadable.iter().find(|(path, _)| Path::new(file).starts_with(path)).map(|(_, problem)| problem)
    }
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(['.', '_', '#', '~']))
}

fn is_spec(path: &Path) -> bool {
    path.extension()
        .is_some_and(|ending| ending.eq_ignore_ascii_case("yaml") || ending.eq_ignore_ascii_case("yml"))
}
