//! The layout of `huggingface_hub`'s cache: `blobs/DIGEST`, linked from `snapshots/COMMIT/NAME`.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use enginery_artifact::{Entry, Pin};
use enginery_base::digests::Digests;
use enginery_base::engine_files::names_within;
use enginery_base::error::{Error, Result};
use enginery_base::state::write_whole;
use enginery_model::digest::is_hex;
use enginery_spec::DATASETS;

use crate::{SELECTION, is_used};

pub struct Cache(PathBuf);

fn folder_name(repo: &str) -> String {
    let kind = if repo.starts_with(DATASETS) { "" } else { "models--" };
    format!("{kind}{}", repo.replace('/', "--"))
}

/// One repository's folder.
pub struct Repo(PathBuf);

impl Repo {
    pub(super) fn of_blob(blob: &Path) -> Self {
        Self(blob.ancestors().nth(2).unwrap_or(blob).into())
    }

    fn blobs(&self) -> PathBuf {
        self.0.join("blobs")
    }

    pub(super) fn snapshots(&self) -> PathBuf {
        self.0.join("snapshots")
    }

    pub fn refs(&self) -> PathBuf {
        self.0.join("refs")
    }
}

impl Cache {
    pub(super) fn new(root: PathBuf) -> Self {
        Self(root)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    fn repo(&self, repo: &str) -> Repo {
        Repo(self.0.join(folder_name(repo)))
    }

    pub fn snapshot(&self, pin: &Pin) -> PathBuf {
        self.repo(&pin.repo).snapshots().join(&pin.commit)
    }

    pub(super) fn blob(&self, pin: &Pin, entry: &Entry) -> PathBuf {
        self.repo(&pin.repo).blobs().join(&entry.digest)
    }

    /// The lock that `huggingface_hub` takes for the same blob.
    pub(super) fn lock(&self, pin: &Pin, entry: &Entry) -> PathBuf {
        self.0.join(".locks").join(folder_name(&pin.repo)).join(format!("{}.lock", entry.digest))
    }

    /// A file of the right size, whose digest is yet to be checked.
    pub fn find(&self, pin: &Pin, name: &str) -> Option<PathBuf> {
        let entry = pin.files.get(name)?;
        // A cache that was copied without its links has the files in the snapshot.
        let places = [self.blob(pin, entry), self.snapshot(pin).join(name)];
        places
            .into_iter()
            .find(|path| path.metadata().is_ok_and(|file| file.is_file() && file.len() == entry.size))
    }

    /// Shows a blob to other clients. A cache may be read-only or lack links; builds need neither.
    pub(super) fn link(&self, pin: &Pin, name: &str) {
        let link = self.snapshot(pin).join(name);
        let target = Path::new(&"../".repeat(2 + name.matches('/').count()))
            .join("blobs")
            .join(&pin.files[name].digest);
        if link.read_link().is_ok_and(|old| old != target) {
            let _ = fs::remove_file(&link);
        }
        let _ = fs::create_dir_all(link.with_file_name(""))
            .and_then(|()| std::os::unix::fs::symlink(target, link));
    }

    /// Names the snapshot as the revision's. Offline clients trust it, so it comes after the last file.
    pub fn mark(&self, pin: &Pin) -> Result<()> {
        let path = self.repo(&pin.repo).refs().join(&pin.revision);
        if pin.revision == pin.commit || fs::read_to_string(&path).is_ok_and(|old| old == pin.commit) {
            return Ok(());
        }
        write_whole(&path, pin.commit.as_bytes())
    }

    /// The revision as the cache has it.
    pub(super) async fn pin(&self, repo: &str, revision: &str, digests: &Digests) -> Result<Option<Pin>> {
        let named = fs::read_to_string(self.repo(repo).refs().join(revision));
        let commit = named.map_or(revision.into(), |commit| commit.trim().to_owned());
        let mut pin = Pin {
            repo: repo.into(),
            revision: revision.into(),
            commit,
            files: BTreeMap::new(),
            file: None,
            selection: SELECTION,
        };
        if !is_hex(&pin.commit, &[40, 64]) || !self.snapshot(&pin).is_dir() {
            return Ok(None);
        }
        let snapshot = self.snapshot(&pin);
        let names = names_within(&snapshot);
        let is_used = is_used(repo, &mut names.iter().map(String::as_str));
        for name in names {
            let path = snapshot.join(&name);
            if !is_used(&name) || path.is_dir() {
                continue;
            }
            // A link without its blob means a file that the model has and the cache has lost.
            if !path.exists() {
                return Ok(None);
            }
            let blob = path.read_link().ok().and_then(|blob| Some(blob.file_name()?.to_str()?.to_owned()));
            let digest = match blob.filter(|blob| is_hex(blob, &[40, 64])) {
                Some(digest) => digest,
                None => digests.sha256(&path).await?,
            };
            pin.files.insert(name, Entry { size: path.metadata().map_err(Error::io(&path))?.len(), digest });
        }
        Ok(Some(pin))
    }
}
