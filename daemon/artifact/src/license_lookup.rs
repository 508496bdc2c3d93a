//! Decides where the licence of a spec's model is to be found.

use std::path::Path;

use enginery_spec::Origin;

use crate::license::{License, LicenseSource};
use crate::report::Report;

impl LicenseSource {
    /// `prebuilt_report` is the report of an engine that was built elsewhere. Licence files beside such an engine win
    /// over what its report says.
    pub fn find(origin: &Origin, commit: Option<&str>, prebuilt_report: Option<&Report>) -> Option<Self> {
        let inherited = || prebuilt_report.and_then(Self::from_report);
        match origin {
            Origin::Hub { repo, revision, .. } => Some(Self::Hub {
                repo: repo.clone(),
                revision: revision.clone(),
                commit: commit.map(String::from),
            }),
            Origin::Folder { path, .. } => Self::copy_from(path).or_else(inherited),
            Origin::Engine(_) => inherited(),
        }
    }

    /// Returns `None` if the folder has no licence.
    fn copy_from(folder: &Path) -> Option<Self> {
        let license = License::in_folder(folder);
        if license == License::default() { None } else { Some(Self::Copy(license)) }
    }

    fn from_report(report: &Report) -> Option<Self> {
        if report.license.is_some() {
            return report.license.clone();
        }
        // A report of version 0.1.0 names only the model, as a folder or as a repository.
        let folder = Path::new(&report.model);
        if folder.is_absolute() {
            return Self::copy_from(folder);
        }
        // The repository's name may go on with `@REVISION` or `/FILE`.
        let repo = report.model.split(['/', '@']).take(2).collect::<Vec<_>>().join("/");
        let commit = report.commit.clone()?;
        Some(Self::Hub { repo, revision: "main".into(), commit: Some(commit) })
    }
}
