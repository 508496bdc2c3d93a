//! The names of an engine's folder and of the files in it.

use std::path::Path;

use enginery_model::digest;

pub const MANIFEST: &str = "manifest.json";

/// Beside an engine, and no part of it.
pub const REPORT: &str = "report.json";

const MAX_DEPTH: usize = 6;

/// Whether an export's file can have this name. It stays within the folder, and Python would not import it.
pub fn is_file_name(name: &str) -> bool {
    let is_plain = |part: &str| {
        (1..=200).contains(&part.len())
            && !part.starts_with('.')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-+=".contains(c))
    };
    name.split('/').count() <= MAX_DEPTH && name.split('/').all(is_plain) && !name.ends_with(".py")
}

/// Of all files at any depth.
pub fn names_within(folder: &Path) -> Vec<String> {
    let all = walkdir::WalkDir::new(folder).into_iter().flatten().filter(|entry| !entry.file_type().is_dir());
    all.filter_map(|entry| Some(entry.path().strip_prefix(folder).ok()?.to_string_lossy().into())).collect()
}

/// For the name of a manifest in a repository, what the names of its engine's files start with.
pub fn published_folder(name: &str) -> Option<&str> {
    name.strip_suffix(MANIFEST).filter(|folder| folder.is_empty() || folder.ends_with('/'))
}

/// Whether a folder among a state folder's engines can have this name.
pub fn is_name(name: &str) -> bool {
    name.split('-').all(|part| digest::is_hex(part, &[8, 16]))
}
