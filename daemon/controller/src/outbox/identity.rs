//! How a daemon names itself in its notifications.

use reqwest::Url;

#[derive(Clone)]
pub struct DaemonIdentity {
    pub name: Option<String>,
    /// The address of its status page.
    pub url: Option<Url>,
}

impl DaemonIdentity {
    /// Returns a link to the status page, or to one job on it.
    pub(super) fn page_url(&self, job: Option<&str>) -> Option<String> {
        let mut url = self.url.clone()?;
        url.set_fragment(job.map(|job| format!("/jobs/{job}")).as_deref());
        Some(url.into())
    }
}
