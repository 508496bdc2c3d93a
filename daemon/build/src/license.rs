//! Fetches the licence that is published with an engine.

use enginery_artifact::{CARD, FILE_NAMES, Journal, License, LicenseSource, MAX_TEXT_BYTES, Report};
use enginery_base::error::Result;

use crate::Builder;

impl Builder {
    /// The licence that goes to the Hub with the engine of this report.
    pub(super) async fn license(&self, report: &Report, journal: &Journal) -> Result<License> {
        let (repo, revision, commit) = match &report.license {
            None => return Ok(License::default()),
            Some(LicenseSource::Copy(license)) => return Ok(license.sanitized()),
            Some(LicenseSource::Hub { repo, revision, commit }) => (repo, revision, commit),
        };
        let mut license = License::default();
        for name in FILE_NAMES.into_iter().chain([CARD]) {
            // A mirror may know a branch by its name only.
            for at in commit.iter().chain([revision]) {
                if let Some(bytes) = self.hub.glance((repo, at), name, MAX_TEXT_BYTES, journal).await? {
                    license.add(name, &bytes);
                    break;
                }
            }
        }
        Ok(license)
    }
}
