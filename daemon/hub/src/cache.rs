//! The layout of `huggingface_hub`'s cache, which Enginery shares with the Hub's other clients.
//!
//! Each repository has a folder. In it, `blobs/DIGEST` holds a file's content, `snapshots/COMMIT/NAME` is a link to
//! that blob, and `refs/REVISION` holds the commit of a branch or tag.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use enginery_artifact::{HubPin, PinnedFile};
use enginery_base::digests::DigestCache;
use enginery_base::engine_files::list_file_names;
use enginery_base::error::{Error, Result};
use enginery_base::state::write_atomically;
use enginery_model::digest::is_hex;
use enginery_spec::DATASET_PREFIX;

use crate::selection::{FileSelection, SELECTION_VERSION};
use crate::xet_hash;

pub struct HubCache {
    root: PathBuf,
}

/// One repository's folder in the cache.
pub struct RepoFolder(PathBuf);

impl RepoFolder {
    pub(crate) fn containing_blob(blob: &Path) -> Self {
        Self(blob.ancestors().nth(2).unwrap_or(blob).into())
    }

    fn blobs(&self) -> PathBuf {
        self.0.join("blobs")
    }

    pub(crate) fn snapshots(&self) -> PathBuf {
        self.0.join("snapshots")
    }

    pub fn refs(&self) -> PathBuf {
        self.0.join("refs")
    }
}

impl HubCache {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    fn repo_folder(&self, repo: &str) -> RepoFolder {
        RepoFolder(self.root.join(folder_name(repo)))
    }

    /// The folder that shows the pin's files under their names.
    pub fn snapshot(&self, pin: &HubPin) -> PathBuf {
        self.repo_folder(&pin.repo).snapshots().join(&pin.commit)
    }

    pub(crate) fn blob_path(&self, pin: &HubPin, name: &str) -> PathBuf {
        self.repo_folder(&pin.repo).blobs().join(&pin.files[name].digest)
    }

    /// The lock file that `huggingface_hub` also takes while it downloads the same blob.
    pub(crate) fn lock_path(&self, pin: &HubPin, name: &str) -> PathBuf {
        let locks = self.root.join(".locks").join(folder_name(&pin.repo));
        locks.join(format!("{}.lock", pin.files[name].digest))
    }

    /// Finds a cached copy of a file that has the right size. Its digest is not checked.
    pub fn find_unverified(&self, pin: &HubPin, name: &str) -> Option<PathBuf> {
        let entry = pin.files.get(name)?;
        let has_right_size =
            |path: &PathBuf| path.metadata().is_ok_and(|file| file.is_file() && file.len() == entry.size);
        // A cache that was copied without its links has the files themselves in the snapshot.
        [self.blob_path(pin, name), self.snapshot(pin).join(name)].into_iter().find(has_right_size)
    }

    /// Links a blob into the snapshot, where other clients look for it. Failures are ignored, because a cache may be
    /// read-only or on a file system without links, and builds read the blob itself.
    pub(crate) fn link_into_snapshot(&self, pin: &HubPin, name: &str) {
        let link = self.snapshot(pin).join(name);
        // The 2 stands for the folders `snapshots/COMMIT`.
        let depth_below_repo = 2 + name.matches('/').count();
        let target = Path::new(&"../".repeat(depth_below_repo)).join("blobs").join(&pin.files[name].digest);
        if link.read_link().is_ok_and(|old_target| old_target != target) {
            let _ = fs::remove_file(&link);
        }
        if fs::create_dir_all(link.with_file_name("")).is_ok() {
            let _ = std::os::unix::fs::symlink(target, link);
        }
    }

    /// Hard-links a verified Xet-only file that another client has cached to our blob name, `xet-HASH`. An offline
    /// build takes a file's digest from its blob's name, and the other client's name does not tell that it is a Xet
    /// hash.
    pub(crate) fn adopt_snapshot_file(&self, pin: &HubPin, name: &str) {
        let link = self.snapshot(pin).join(name);
        if link.is_symlink()
            && let Ok(foreign_blob) = link.canonicalize()
            && fs::hard_link(foreign_blob, self.blob_path(pin, name)).is_ok()
        {
            self.link_into_snapshot(pin, name);
        }
    }

    /// Records the pin's commit as that of its revision. Offline clients take this to mean that the snapshot is
    /// complete, so call it after the last file has been downloaded.
    pub fn write_ref(&self, pin: &HubPin) -> Result<()> {
        if pin.revision == pin.commit {
            return Ok(());
        }
        let ref_path = self.repo_folder(&pin.repo).refs().join(&pin.revision);
        if fs::read_to_string(&ref_path).is_ok_and(|commit| commit == pin.commit) {
            return Ok(());
        }
        write_atomically(&ref_path, pin.commit.as_bytes())
    }

    /// Pins a revision from the cache alone. Returns `None` if the cache does not have it, or has lost a file of it.
    pub(crate) async fn pin_revision(
        &self,
        repo: &str,
        revision: &str,
        digests: &DigestCache,
    ) -> Result<Option<HubPin>> {
        let repo_folder = self.repo_folder(repo);
        let commit = match fs::read_to_string(repo_folder.refs().join(revision)) {
            Ok(commit) => commit.trim().to_owned(),
            Err(_) => revision.to_owned(),
        };
        let snapshot = repo_folder.snapshots().join(&commit);
        // A commit's id is a SHA-1 or a SHA-256, with 40 or 64 hex digits.
        if !is_hex(&commit, &[40, 64]) || !snapshot.is_dir() {
            return Ok(None);
        }
        let names = list_file_names(&snapshot);
        let selection = FileSelection::new(repo, names.iter().map(String::as_str));
        let mut files = BTreeMap::new();
        for name in names {
            let path = snapshot.join(&name);
            if !selection.includes(&name) || path.is_dir() {
                continue;
            }
            // A link without its blob stands for a file that the model has and the cache has lost.
            if !path.exists() {
                return Ok(None);
            }
            let digest = match digest_from_link(&path) {
                Some(digest) => digest,
                None => digests.sha256(&path).await?,
            };
            let size = path.metadata().map_err(Error::io(&path))?.len();
            files.insert(name, PinnedFile { size, digest });
        }
        Ok(Some(HubPin {
            repo: repo.into(),
            revision: revision.into(),
            commit,
            files,
            file: None,
            selection: SELECTION_VERSION,
        }))
    }
}

/// Gives `models--OWNER--NAME` or `datasets--OWNER--NAME`. The id of a dataset already starts with its kind.
fn folder_name(repo: &str) -> String {
    let kind_prefix = if repo.starts_with(DATASET_PREFIX) { "" } else { "models--" };
    format!("{kind_prefix}{}", repo.replace('/', "--"))
}

/// The digest that names the blob to which a snapshot's link points.
fn digest_from_link(link: &Path) -> Option<String> {
    let blob = link.read_link().ok()?;
    let blob_name = blob.file_name()?.to_str()?;
    if is_hex(blob_name, &[40, 64]) || xet_hash::from_digest(blob_name).is_some() {
        return Some(blob_name.to_owned());
    }
    None
}
