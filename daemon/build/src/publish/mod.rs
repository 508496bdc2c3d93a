//! Puts an engine that has passed on the Hub, with its report, its licence and a model card.

mod card;
mod license;

use std::collections::BTreeMap;
use std::path::Path;

use enginery_artifact::engine::{self, MAX_MANIFEST_BYTES, Manifest};
use enginery_artifact::{Attachments, Journal, MAX_LICENSE_BYTES, MODEL_CARD, Published, Report};
use enginery_base::engine_files::{MANIFEST, REPORT};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::StateFolder;
use enginery_hub::{Hub, RepoState, Upload, UploadFile};
use enginery_model::digest;
use enginery_spec::{Job, Publish};
use serde_json::json;

use self::card::{is_same_but_for_report, model_card};
use self::license::fetch_license;

/// The files that are published with every engine, although its manifest does not list them.
const UNLISTED_FILES: [&str; 3] = [MODEL_CARD, REPORT, MANIFEST];

pub struct Publisher<'a> {
    pub state: &'a StateFolder,
    pub hub: &'a Hub,
    pub job: &'a Job,
    /// The spec's `publish`.
    pub destination: &'a Publish,
    pub journal: &'a Journal,
}

impl Publisher<'_> {
    pub async fn publish(&self, report: &Report) -> Result<Published> {
        let Self { state, hub, job, destination, journal } = *self;
        journal.begin_step("publish");
        let repo = destination.hub.as_str();
        let upload = Upload { hub, repo, resume_folder: state.cache("uploads"), journal };
        let wants_private = destination.private != Some(false);
        let RepoState { head_commit: parent_commit, is_private } = upload.ensure_repo(wants_private).await?;
        if is_private != wants_private {
            return Err(self.visibility_error(is_private));
        }
        let revision = parent_commit.as_deref().unwrap_or("main");

        let folder = state.engine(&report.engine);
        let verified_folder = folder.clone();
        let sha256 = report.engine_sha256.clone();
        let manifest =
            tokio::task::spawn_blocking(move || engine::verify(&verified_folder, Some(&sha256))).await??;
        let pin = engine::read_pin(&folder)?;
        let old_manifest = self.read_remote(revision, MANIFEST, MAX_MANIFEST_BYTES as usize).await?;
        let license = fetch_license(report.license.as_ref(), hub, journal).await?;
        let card = model_card(job, destination, report, &self.license_name(license.name));
        let old_card = self.read_remote(revision, MODEL_CARD, MAX_LICENSE_BYTES).await?;

        let mut texts = BTreeMap::new();
        for (name, text) in &license.files {
            if self.lacks_license_file(revision, name, text).await? {
                texts.insert(name.as_str(), text.clone());
            }
        }
        // If only the report differs, because the gate ran again, no commit is made.
        let is_up_to_date = texts.is_empty()
            && old_manifest.as_ref().is_some_and(|bytes| digest::of_bytes(bytes) == pin.digest)
            && old_card.is_some_and(|old_card| is_same_but_for_report(&old_card, &card));
        if is_up_to_date && let Some(commit) = &parent_commit {
            journal.log(format!("{repo} has this engine already"));
            return Ok(self.published(commit.clone()));
        }
        let old_manifest =
            old_manifest.and_then(|bytes| Manifest::parse(&String::from_utf8_lossy(&bytes)).ok());
        self.require_no_foreign_files(revision, &manifest, old_manifest.as_ref()).await?;

        // The adapters and the draft are not published.
        let engine_report = Report { attached: Attachments::default(), published: None, ..report.clone() };
        texts.insert(MODEL_CARD, card);
        texts.insert(REPORT, format!("{:#}\n", json!(engine_report)));
        let staging = state.create_staging()?;
        let mut files = self.engine_files(&folder, &manifest, pin.digest)?;
        files.extend(self.stage_texts(staging.folder.path(), texts)?);
        let stale_paths = self.stale_paths(revision, &manifest, old_manifest.as_ref()).await?;

        let message = format!("Engine {} of {}", report.engine, job.name);
        let commit = upload.commit(&files, &stale_paths, &message, parent_commit.as_deref()).await?;
        journal.log(format!("published to {repo} as the commit {commit:.12}"));
        Ok(self.published(commit))
    }

    fn published(&self, commit: String) -> Published {
        Published { hub: self.destination.hub.clone(), path: self.destination.path.clone(), commit }
    }

    fn visibility_error(&self, is_private: bool) -> Error {
        let repo = &self.destination.hub;
        let problem = if is_private {
            let hint = "make it public on the Hub, or remove the key";
            self.job.key_problem("publish.private", &format!("is false, but {repo} is private"), hint)
        } else {
            let hint = "set `publish.private: false`, or make it private";
            self.job.key_problem("publish.hub", &format!("is {repo}, which is public"), hint)
        };
        problem.into()
    }

    fn license_name(&self, name_in_card: Option<String>) -> String {
        if let Some(name) = self.destination.license.clone().or(name_in_card) {
            return name;
        }
        let warning =
            "the model's card names no licence, so it is published as `unknown`; `publish.license` names one";
        self.journal.log(format!("warning: {warning}"));
        "unknown".into()
    }

    /// Whether the repository lacks this licence file. One that is there already is never replaced, and gets a warning
    /// if its text differs.
    async fn lacks_license_file(&self, revision: &str, name: &str, text: &str) -> Result<bool> {
        let Some(remote) = self.read_remote(revision, name, MAX_LICENSE_BYTES).await? else {
            return Ok(true);
        };
        if remote != text.as_bytes() {
            let repo = &self.destination.hub;
            let path = self.remote_path(name);
            self.journal.log(format!("warning: {repo} keeps its {path}, which differs from the model's"));
        }
        Ok(false)
    }

    /// Refuses to replace a file that no earlier upload of Enginery's put there.
    async fn require_no_foreign_files(
        &self,
        revision: &str,
        manifest: &Manifest,
        old: Option<&Manifest>,
    ) -> Result<()> {
        let names: Vec<&str> = manifest.files.keys().map(String::as_str).chain(UNLISTED_FILES).collect();
        for name in names {
            let is_ours =
                old.is_some_and(|old| old.files.contains_key(name) || UNLISTED_FILES.contains(&name));
            if !is_ours && self.exists_remotely(revision, name).await? {
                let message = format!(
                    "{} has a {} that Enginery did not put there, and it would be replaced",
                    self.destination.hub,
                    self.remote_path(name)
                );
                return Err(Error::new(
                    ErrorClass::Denied,
                    message,
                    "name another repository, or a folder in `publish.path`",
                ));
            }
        }
        Ok(())
    }

    /// Returns the paths that the previously published engine has in the repository and the new engine does not have.
    async fn stale_paths(
        &self,
        revision: &str,
        manifest: &Manifest,
        old: Option<&Manifest>,
    ) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        let Some(old) = old else { return Ok(paths) };
        for name in old.files.keys() {
            if !manifest.files.contains_key(name) && self.exists_remotely(revision, name).await? {
                paths.push(self.remote_path(name));
            }
        }
        Ok(paths)
    }

    fn engine_files(
        &self,
        folder: &Path,
        manifest: &Manifest,
        manifest_digest: String,
    ) -> Result<Vec<UploadFile>> {
        let mut files = Vec::new();
        for (name, sha256) in &manifest.files {
            files.push(self.upload_file(folder, name, sha256.clone())?);
        }
        files.push(self.upload_file(folder, MANIFEST, manifest_digest)?);
        Ok(files)
    }

    /// Writes the texts into a folder, since only files can be uploaded.
    fn stage_texts(&self, folder: &Path, texts: BTreeMap<&str, String>) -> Result<Vec<UploadFile>> {
        let mut files = Vec::new();
        for (name, text) in texts {
            std::fs::write(folder.join(name), &text).map_err(Error::io(folder))?;
            files.push(self.upload_file(folder, name, digest::of_bytes(text.as_bytes()))?);
        }
        Ok(files)
    }

    fn upload_file(&self, folder: &Path, name: &str, sha256: String) -> Result<UploadFile> {
        let path = folder.join(name);
        let size = path.metadata().map_err(Error::io(&path))?.len();
        Ok(UploadFile { name: self.remote_path(name), size, path, sha256 })
    }

    /// Returns where a file of the engine goes in the repository.
    fn remote_path(&self, name: &str) -> String {
        match &self.destination.path {
            Some(folder) => format!("{folder}/{name}"),
            None => name.into(),
        }
    }

    /// Returns the start of a file in the repository, if it exists.
    async fn read_remote(&self, revision: &str, name: &str, max_bytes: usize) -> Result<Option<Vec<u8>>> {
        let repo = self.destination.hub.as_str();
        self.hub.read_file_start(repo, revision, &self.remote_path(name), max_bytes, self.journal).await
    }

    async fn exists_remotely(&self, revision: &str, name: &str) -> Result<bool> {
        Ok(self.read_remote(revision, name, 1).await?.is_some())
    }
}
