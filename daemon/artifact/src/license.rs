//! A model's licence. Many licences ask that their text goes with every copy of the weights.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_model::files::read_limited;
use enginery_spec::is_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

// RENAME: MODEL_CARD
pub const CARD: &str = "README.md";

// RENAME: MAX_LICENSE_BYTES
pub const MAX_TEXT_BYTES: usize = 1 << 20;

// RENAME: LICENSE_FILES
pub const FILE_NAMES: [&str; 5] = ["LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md"];

/// Where a model's licence can be found without its checkpoint.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LicenseSource {
    /// A repository keeps the licence, so a build need not download it.
    Hub { repo: String, revision: String, commit: Option<String> },
    /// A local folder may be gone when the engine is published, so its licence is copied.
    Copy(License),
}

/// A licence's name and texts.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct License {
    /// The value of `license` in the model card.
    pub name: Option<String>,
    /// The texts, by file name.
    pub files: BTreeMap<String, String>,
}

impl License {
    pub(crate) fn in_folder(folder: &Path) -> Self {
        let mut license = Self::default();
        for name in FILE_NAMES.into_iter().chain([CARD]) {
            if let Ok(bytes) = read_limited(&folder.join(name), name, MAX_TEXT_BYTES as u64) {
                license.add(name, &bytes);
            }
        }
        license
    }

    /// Drops names that no licence has. A report may come from elsewhere, and the names become paths.
    pub fn sanitized(&self) -> Self {
        let mut license = self.clone();
        license.files.retain(|name, _| FILE_NAMES.contains(&name.as_str()));
        license.name = license.name.filter(|name| is_name(name));
        license
    }

    /// Takes in one of the licence files, or the name that the model card gives.
    // RENAME: add_file
    pub fn add(&mut self, file_name: &str, bytes: &[u8]) {
        let text = String::from_utf8_lossy(bytes).into_owned();
        if file_name == CARD {
            self.name = name_in_card(&text);
        } else {
            self.files.insert(file_name.into(), text);
        }
    }
}

fn name_in_card(card: &str) -> Option<String> {
    let front_matter = card.lines().skip(1).take_while(|line| line.trim() != "---");
    front_matter
        .filter_map(|line| line.strip_prefix("license:"))
        .map(|name| name.trim().trim_matches(['"', '\'']).to_owned())
        .find(|name| is_name(name))
}
