//! A model's licence. Many licences ask that their text goes with every copy of the weights.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_model::files::read_limited;
use enginery_spec::{Origin, is_name};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::report::Report;

pub const CARD: &str = "README.md";

pub const MAX_TEXT_BYTES: usize = 1 << 20;

pub const FILE_NAMES: [&str; 5] = ["LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "USE_POLICY.md"];

/// Where a model's licence can be found without its checkpoint.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LicenseSource {
    /// A repository keeps it, so a build need not download it.
    Hub { repo: String, revision: String, commit: Option<String> },
    /// A folder may be gone by the time that the engine is published.
    Copy(License),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct License {
    /// As the model card has it.
    pub name: Option<String>,
    /// The texts, by file name.
    pub files: BTreeMap<String, String>,
}

impl License {
    fn in_folder(folder: &Path) -> Self {
        let mut license = Self::default();
        for name in FILE_NAMES.into_iter().chain([CARD]) {
            if let Ok(bytes) = read_limited(&folder.join(name), name, MAX_TEXT_BYTES as u64) {
                license.add(name, &bytes);
            }
        }
        license
    }

    /// A report may come from elsewhere, and these names become paths.
    pub fn sanitized(&self) -> Self {
        let mut license = self.clone();
        license.files.retain(|name, _| FILE_NAMES.contains(&name.as_str()));
        license.name = license.name.filter(|name| is_name(name));
        license
    }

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

impl LicenseSource {
    /// `came_with` is the report of an engine that was built elsewhere. Files beside that engine win over it.
    pub fn of(origin: &Origin, commit: Option<&str>, came_with: Option<&Report>) -> Option<Self> {
        let inherited = came_with.and_then(Self::of_report);
        match origin {
            Origin::Hub { repo, revision, .. } => Some(Self::Hub {
                repo: repo.clone(),
                revision: revision.clone(),
                commit: commit.map(String::from),
            }),
            Origin::Folder { path, .. } => {
                let own = License::in_folder(path);
                if own == License::default() { inherited } else { Some(Self::Copy(own)) }
            }
            Origin::Engine(_) => inherited,
        }
    }

    /// A report of version 0.1.0 names only the model.
    fn of_report(report: &Report) -> Option<Self> {
        if report.license.is_some() {
            return report.license.clone();
        }
        let folder = Path::new(&report.model);
        if folder.is_absolute() {
            let license = License::in_folder(folder);
            return (license != License::default()).then_some(Self::Copy(license));
        }
        // The name may go on with `@REVISION` or `/FILE`.
        let repo = report.model.split(['/', '@']).take(2).collect::<Vec<_>>().join("/");
        let commit = report.commit.clone()?;
        Some(Self::Hub { repo, revision: "main".into(), commit: Some(commit) })
    }
}
