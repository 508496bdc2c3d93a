//! Fetches the licence that is published with an engine.

use enginery_artifact::{Journal, LICENSE_FILES, License, LicenseSource, MAX_LICENSE_BYTES, MODEL_CARD};
use enginery_base::error::Result;
use enginery_hub::Hub;

pub async fn fetch_license(source: Option<&LicenseSource>, hub: &Hub, journal: &Journal) -> Result<License> {
    let (repo, revision, commit) = match source {
        None => return Ok(License::default()),
        Some(LicenseSource::Copy(license)) => return Ok(license.sanitized()),
        Some(LicenseSource::Hub { repo, revision, commit }) => (repo, revision, commit),
    };
    let mut license = License::default();
    for name in LICENSE_FILES.into_iter().chain([MODEL_CARD]) {
        // The commit is tried first. A mirror may know a branch by its name only.
        for git_ref in commit.iter().chain([revision]) {
            if let Some(bytes) = hub.read_file_start(repo, git_ref, name, MAX_LICENSE_BYTES, journal).await? {
                license.add_file(name, &bytes);
                break;
            }
        }
    }
    Ok(license)
}
