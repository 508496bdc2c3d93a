//! Which files of a repository go into a pin.

use enginery_base::engine_files::{is_engine_file_name, published_folder};
use enginery_model::files;
use enginery_spec::DATASET_PREFIX;
use enginery_spec::quantization::samples;

/// The version of the rule in [`FileSelection`], which each pin records. Raise it when builds start to read files of
/// other names, so that older pins are listed again.
pub const SELECTION_VERSION: u32 = 3;

/// The rule that tells whether some build may read a file of a repository.
pub enum FileSelection {
    Dataset,
    Model {
        /// The folders that hold a published engine, as prefixes of file names.
        engine_folders: Vec<String>,
    },
}

impl FileSelection {
    /// The rule for a repository that has files of these names.
    pub fn new<'a>(repo: &str, names: impl Iterator<Item = &'a str>) -> Self {
        if repo.starts_with(DATASET_PREFIX) {
            return Self::Dataset;
        }
        let valid_names = names.filter(|name| is_engine_file_name(name));
        Self::Model { engine_folders: valid_names.filter_map(published_folder).map(String::from).collect() }
    }

    pub fn includes(&self, name: &str) -> bool {
        match self {
            Self::Dataset => samples::is_dataset_file_name(name),
            Self::Model { engine_folders } => {
                let is_in_folder =
                    |folder: &String| name.strip_prefix(folder).is_some_and(is_engine_file_name);
                files::is_used(name)
                    || files::is_nested_companion(name)
                    || engine_folders.iter().any(is_in_folder)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_published_engine_is_selected_whole_and_a_checkpoints_code_is_not() {
        let names = ["config.json", "modeling.py", "npu/manifest.json", "npu/build.sh", "other/build.sh"];
        let selection = FileSelection::new("acme/tiny", names.into_iter());
        let selected: Vec<&str> = names.into_iter().filter(|name| selection.includes(name)).collect();
        assert_eq!(selected, ["config.json", "npu/manifest.json", "npu/build.sh"]);
    }
}
