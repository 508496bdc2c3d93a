//! The names of an engine's folder and of the files in it.

use std::path::Path;

use enginery_model::digest;

pub const MANIFEST: &str = "manifest.json";

/// The gate's report lies in the engine's folder, but is not part of the engine.
pub const REPORT: &str = "report.json";

/// The most parts that the path of an exported file can have.
const MAX_DEPTH: usize = 6;

/// Whether an exported file can have this relative path. It must stay inside the engine's folder, and must not be a
/// module that Python could import.
pub fn is_engine_file_name(name: &str) -> bool {
    let is_safe_part = |part: &str| {
        (1..=200).contains(&part.len())
            && !part.starts_with('.')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-+=".contains(c))
    };
    name.split('/').count() <= MAX_DEPTH && name.split('/').all(is_safe_part) && !name.ends_with(".py")
}

/// Returns the relative paths of all files in a folder, at any depth.
pub fn list_file_names(folder: &Path) -> Vec<String> {
    let mut names = Vec::new();
    for entry in walkdir::WalkDir::new(folder).into_iter().flatten() {
        if !entry.file_type().is_dir()
            && let Ok(relative_path) = entry.path().strip_prefix(folder)
        {
            names.push(relative_path.to_string_lossy().into());
        }
    }
    names
}

/// Given the path of a manifest in a Hub repository, returns the prefix of its engine's files, such as `q4/`. Returns
/// `None` for any other file.
pub fn published_folder(name: &str) -> Option<&str> {
    name.strip_suffix(MANIFEST).filter(|folder| folder.is_empty() || folder.ends_with('/'))
}

/// Whether a folder under `engines/` can have this name: groups of 8 or 16 hex digits, joined by `-`.
pub fn is_engine_folder_name(name: &str) -> bool {
    name.split('-').all(|part| digest::is_hex(part, &[8, 16]))
}
