//! A model's licence. Many licences ask that their text goes with every copy of the weights.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_model::files::read_limited;
use enginery_spec::is_job_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const MODEL_CARD: &str = "README.md";

pub const MAX_LICENSE_BYTES: usize = 1 << 20;

pub const LICENSE_FILES: [&str; 5] = ["LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md"];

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
        for name in LICENSE_FILES.into_iter().chain([MODEL_CARD]) {
            if let Ok(bytes) = read_limited(&folder.join(name), name, MAX_LICENSE_BYTES as u64) {
                license.add_file(name, &bytes);
            }
        }
        license
    }

    /// Drops names that no licence has. A report may come from elsewhere, and the names become paths.
    pub fn sanitized(&self) -> Self {
        let mut license = self.clone();
        license.files.retain(|name, _| LICENSE_FILES.contains(&name.as_str()));
        license.name = license.name.filter(|name| is_job_name(name));
        license
    }

    /// Takes in one of the licence files, or the name that the model card gives.
    pub fn add_file(&mut self, file_name: &str, bytes: &[u8]) {
        let text = String::from_utf8_lossy(bytes).into_owned();
        if file_name == MODEL_CARD {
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
        .find(|name| is_job_name(name))
}
