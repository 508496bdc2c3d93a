//! The syntax of job names, Hub ids, revisions and names of weights files.

use std::path::Path;

use enginery_model::files;

pub const NAME_RULE: &str =
    "a name has 1 to 100 letters, digits, `.`, `_` or `-`, and starts with a letter or a digit";

/// Whether a job or an adapter can have this name.
pub fn is_job_name(name: &str) -> bool {
    name.chars().count() <= 100
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
}

/// Returns the name of the job in a spec file that gives no `name`.
pub fn default_job_name(file: impl AsRef<Path>) -> String {
    file.as_ref().file_stem().unwrap_or_default().to_string_lossy().into()
}

/// Whether the Hub allows this repository id. The rule also keeps an id from leading out of the cache folder.
pub fn is_hub_id(id: &str) -> bool {
    let is_valid_part = |part: &str| {
        (1..=96).contains(&part.len())
            && !part.starts_with(['.', '-'])
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_valid_part) && !id.contains("..") && !id.contains("--")
}

/// Whether this can name a branch, a tag or a commit.
pub fn is_revision(revision: &str) -> bool {
    revision.len() <= 200
        && revision.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
        && !revision.contains(|c: char| c.is_control() || c.is_whitespace() || c == '\\')
}

/// Whether this can name a GGUF or an `.npz` file within a checkpoint.
pub fn is_weights_file(file: &str) -> bool {
    file.len() <= 500 && files::is_used(file) && files::is_selectable_weights(file)
}
