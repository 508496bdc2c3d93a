//! Fetches the licence that is published with an engine.

use enginery_artifact::{CARD, FILE_NAMES, Journal, License, LicenseSource, MAX_TEXT_BYTES};
use enginery_base::error::Result;
use enginery_hub::Hub;

pub async fn fetch_license(source: Option<&LicenseSource>, hub: &Hub, journal: &Journal) -> Result<License> {
    let (repo, revision, commit) = match source {
        None => return Ok(License::default()),
        Some(LicenseSource::Copy(license)) => return Ok(license.sanitized()),
        Some(LicenseSource::Hub { repo, revision, commit }) => (repo, revision, commit),
    };
    let mut license = License::default();
    for name in FILE_NAMES.into_iter().chain([CARD]) {
        // The commit is tried first. A mirror may know a branch by its name only.
        for git_ref in commit.iter().chain([revision]) {
            if let Some(bytes) = hub.glance((repo, git_ref), name, MAX_TEXT_BYTES, journal).await? {
                license.add(name, &bytes);
                break;
            }
        }
    }
    Ok(license)
}
