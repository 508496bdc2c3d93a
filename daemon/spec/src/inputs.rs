//! Finds the other files and folders that a spec names, and keeps a spec from git inside its commit.

use std::path::{Path, PathBuf};

use enginery_base::host;
use enginery_model::{Files, Problem};

use crate::text_file::read_text_file;

/// Resolves the paths in one spec, and records them so that the daemon can watch them.
pub struct SpecInputs<'a> {
    spec_file: &'a Path,
    /// For a spec from git, the canonical path of the folder that holds its commit's files.
    commit_folder: Option<&'a Path>,
    /// Every path that was resolved so far, whether or not it exists.
    pub paths: Vec<PathBuf>,
}

impl<'a> SpecInputs<'a> {
    pub fn new(spec_file: &'a Path, commit_folder: Option<&'a Path>) -> Self {
        Self { spec_file, commit_folder, paths: Vec::new() }
    }

    /// Resolves the path of a file. A spec from git cannot name the host's files, because a chat template would show
    /// their contents to any client.
    pub fn resolve_file(&mut self, written_path: &str) -> Result<PathBuf, Problem> {
        let path = self.resolve(written_path);
        if self.commit_folder.is_some() && !is_relative(written_path) {
            return Err(leaves_commit());
        }
        require_inside_commit(&path, self.commit_folder)?;
        Ok(path)
    }

    /// Reads a text file of at most `limit` bytes, which must not be empty.
    pub fn read_text(&mut self, written_path: &str, limit: u64) -> Result<String, Problem> {
        let path = self.resolve_file(written_path)?;
        let text = read_text_file(&path, limit)?;
        if text.trim().is_empty() {
            return Err(Problem::new("the file is empty", "fill it, or remove the key"));
        }
        Ok(text)
    }

    /// Resolves the folder of a checkpoint. Weights are seldom kept in git, so even a spec from git may give the
    /// absolute path of a folder on the host.
    pub fn resolve_folder(&mut self, written_path: &str, file: Option<&str>) -> Result<PathBuf, Problem> {
        let folder = self.resolve(written_path);
        if self.commit_folder.is_some() && is_relative(written_path) {
            require_inside_commit(&folder, self.commit_folder)?;
            let files = Files::in_folder_and_beside(&folder, file).unwrap_or_default();
            for path in files.0.values() {
                require_inside_commit(path, self.commit_folder)?;
            }
        }
        if let Some(file) = file {
            self.paths.push(folder.join(file));
        }
        Ok(folder.canonicalize().unwrap_or(folder))
    }

    fn resolve(&mut self, written_path: &str) -> PathBuf {
        let path = host::resolve_relative_to_file(self.spec_file, written_path);
        let path = std::path::absolute(&path).unwrap_or(path);
        self.paths.push(path.clone());
        path
    }
}

/// Whether a path in a spec is relative to the spec's folder.
pub fn is_relative(written_path: &str) -> bool {
    !written_path.starts_with('/') && !written_path.starts_with("~/")
}

/// Refuses a path that leads out of the commit's folder, if there is one. Every ancestor of the path must stay inside
/// too, so that the answer reveals nothing about the files outside.
pub fn require_inside_commit(path: &Path, commit_folder: Option<&Path>) -> Result<(), Problem> {
    let Some(commit_folder) = commit_folder else { return Ok(()) };
    for ancestor in path.ancestors().take_while(|ancestor| *ancestor != commit_folder) {
        let leads_outside = match ancestor.canonicalize() {
            Ok(real_path) => !real_path.starts_with(commit_folder),
            // A dangling link may point anywhere.
            Err(_) => ancestor.is_symlink(),
        };
        if leads_outside {
            return Err(leaves_commit());
        }
    }
    Ok(())
}

fn leaves_commit() -> Problem {
    Problem::new("the path leaves the commit", "commit the file, and name it relative to the spec")
}
