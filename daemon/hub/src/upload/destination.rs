//! The repository that an upload writes to, and the files that it sends.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use enginery_artifact::Journal;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_model::digest;
use reqwest::{Response, Url};
use serde_json::Value;

use super::hf_hub_writes;
use crate::hub::Hub;

/// Every upload goes to this branch.
pub const BRANCH: &str = "main";

/// A file on this machine that is to be uploaded.
pub struct UploadFile {
    /// Its path within the repository.
    pub name: String,
    pub path: PathBuf,
    pub size: u64,
    pub sha256: String,
}

/// A repository as it is before an upload.
pub struct RepoState {
    /// The commit of the branch that uploads go to, if the branch exists.
    pub head_commit: Option<String>,
    pub is_private: bool,
}

/// An upload to one repository.
pub struct Upload<'a> {
    pub hub: &'a Hub,
    pub repo: &'a str,
    /// The folder that keeps the state of unfinished uploads, from which they resume.
    pub resume_folder: PathBuf,
    pub journal: &'a Journal,
}

impl Upload<'_> {
    /// Creates the repository unless it exists.
    pub async fn ensure_repo(&self, private: bool) -> Result<RepoState> {
        let existing_info = match self.hub.model_info(self.repo, BRANCH, self.journal).await {
            Ok(info) => info,
            // The Hub refuses a repository that does not exist as it refuses one that we may not see.
            Err(error) if error.class == ErrorClass::Denied => Value::Null,
            Err(error) => return Err(error),
        };
        let info = if existing_info.is_null() {
            hf_hub_writes::create_repo(&self.hub.client, self.repo, private, self.journal).await?;
            self.hub.model_info(self.repo, BRANCH, self.journal).await?
        } else {
            existing_info
        };
        let head_commit = info["sha"].as_str().map(String::from);
        let is_private = info["private"] == true;
        Ok(RepoState { head_commit, is_private })
    }

    pub(super) async fn post(&self, url: &Url, content_type: &str, body: String) -> Result<Response> {
        self.hub.client.post(url, content_type, body, self.repo, self.journal).await
    }

    /// Where the state of this file's upload to this repository is kept.
    pub(super) fn resume_path(&self, file: &UploadFile) -> PathBuf {
        self.resume_folder.join(digest::of_value(&(self.hub.client.endpoint(), self.repo, &file.sha256)))
    }

    /// The folder is private to its owner, because it holds signed URLs.
    pub(super) fn create_resume_folder(&self) -> Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.resume_folder)
            .map_err(Error::io(&self.resume_folder))
    }
}
