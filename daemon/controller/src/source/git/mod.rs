//! A branch or tag of a repository, kept in a clone of our own.

mod address;
mod command;

use std::fs;
use std::path::{Path, PathBuf};

use enginery_base::error::{Class, Error, Result};
use enginery_base::secrets::GIT_TOKEN;

pub use self::address::Address;
pub use self::command::Git;
use super::Snapshot;

/// Where the clone keeps what it follows.
const FETCHED: &str = "refs/enginery/source";
const MAX_FILES: usize = 100_000;
const MAX_BYTES: u64 = 4 << 30;

#[derive(Clone)]
pub struct Repository {
    pub address: Address,
    /// Such as `HEAD`, `refs/heads/main` or `refs/tags/v1`.
    pub reference: String,
    /// Within the commit, the folder of specs.
    pub subfolder: PathBuf,
    /// Holds `clone/` and `files/`.
    pub folder: PathBuf,
}

impl Repository {
    /// The specs of the commit that the remote has now.
    pub async fn read(&self) -> Result<Snapshot> {
        let has_failed =
            |update: &Result<String>| update.as_ref().is_err_and(|error| error.class == Class::Retry);
        let mut update = self.update().await;
        if has_failed(&update) {
            // A clone is thrown away only if the remote can give it again, and the failure was not a passing one.
            self.remote_head().await?;
            update = self.update().await;
        }
        if let (true, Err(error)) = (has_failed(&update), &update) {
            tracing::warn!("the clone is made anew: {error}");
            fs::remove_dir_all(self.clone_folder()).or_else(|_| fs::remove_file(self.clone_folder())).ok();
            update = self.update().await;
        }
        let commit = update?;
        let files = self.files().canonicalize().map_err(Error::io(&self.files()))?;
        let root = files.join(&self.subfolder);
        let snapshot = tokio::task::spawn_blocking(move || Snapshot::of_commit(&root, &files)).await?;
        Ok(Snapshot { commit: Some(commit), ..snapshot })
    }

    /// Whether `head` is `commit` or comes after it. `commit` may be abbreviated.
    pub async fn contains(&self, head: &str, commit: &str) -> bool {
        head.starts_with(commit)
            || self.local().run(&["merge-base", "--is-ancestor", commit, head]).await.is_ok()
    }

    async fn update(&self) -> Result<String> {
        let clone = self.clone_folder();
        if !clone.exists() {
            // A clone must name its objects as the remote does.
            let is_sha256 = self.remote_head().await?.len() == 64;
            fs::create_dir_all(&self.folder).map_err(Error::io(&self.folder))?;
            let mut init = vec!["init", "--quiet", "--bare", "--template="];
            init.extend(is_sha256.then_some("--object-format=sha256"));
            self.local().run(&init).await?;
        }
        let url = &self.address.url;
        let fetch = [
            "fetch",
            "--quiet",
            "--no-tags",
            "--no-recurse-submodules",
            "--",
            url,
            &format!("+{}:{FETCHED}", self.reference),
        ];
        Git::new().reaching(&self.address).option("--git-dir", &clone).run(&fetch).await?;
        let commit = self.local().run(&["rev-parse", "--verify", &format!("{FETCHED}^{{commit}}")]).await?;
        self.check_out(&commit).await?;
        Ok(commit)
    }

    /// In place, so that a checkpoint that a commit leaves alone keeps its stamps. It also undoes
    /// whatever was done to the files by hand.
    async fn check_out(&self, commit: &str) -> Result<()> {
        let listing = self.local().run(&["ls-tree", "-r", "-l", commit]).await?;
        let sizes = listing
            .lines()
            .map(|line| line.split_whitespace().nth(3).and_then(|size| size.parse().ok()).unwrap_or(0));
        if sizes.clone().count() > MAX_FILES || sizes.fold(0, u64::saturating_add) > MAX_BYTES {
            let message =
                format!("the commit has more than the limit of {MAX_FILES} files or {} GiB", MAX_BYTES >> 30);
            return Err(Error::stall(message, "keep the specs in a repository of their own"));
        }
        fs::create_dir_all(self.files()).map_err(Error::io(&self.files()))?;
        let in_files = || self.local().option("--work-tree", self.files()).option("-C", self.files());
        in_files().run(&["read-tree", "--reset", "-u", commit]).await?;
        in_files().run(&["clean", "-ffdxq"]).await.map(drop)
    }

    async fn remote_head(&self) -> Result<String> {
        let (url, reference) = (&self.address.url, &self.reference);
        let hint = format!(
            "check the address, the network, and {GIT_TOKEN} or the ssh key and known hosts; no job is removed meanwhile"
        );
        let found = Git::new().reaching(&self.address).run(&["ls-remote", "--", url, reference]).await;
        let found = found.map_err(|error| {
            let cause = error.to_string();
            Error::new(
                Class::Unreachable,
                format!("{url} cannot be read: {}", cause.trim_start_matches("git ls-remote: ")),
                hint,
            )
        })?;
        let head = found.lines().find_map(|line| line.strip_suffix(reference)?.strip_suffix('\t'));
        let hint = "push it, or check --branch and --tag; no job is removed meanwhile";
        head.map(Into::into).ok_or_else(|| Error::stall(format!("{url} has no {reference}"), hint))
    }

    fn local(&self) -> Git {
        Git::new().unconfigured().option("--git-dir", self.clone_folder())
    }

    fn clone_folder(&self) -> PathBuf {
        self.folder.join("clone")
    }

    pub fn files(&self) -> PathBuf {
        self.folder.join("files")
    }
}

/// For clap: a folder within a commit.
pub fn subfolder(text: &str) -> Result<PathBuf, String> {
    use std::path::Component::{CurDir, Normal};
    let parts = Path::new(text).components().filter(|part| *part != CurDir);
    if parts.clone().all(|part| matches!(part, Normal(_))) {
        Ok(parts.collect())
    } else {
        Err("name a folder within the repository, such as jobs".into())
    }
}

/// For clap: the name of a branch or a tag.
pub fn reference_name(text: &str) -> Result<String, String> {
    let is_name = enginery_spec::is_revision(text)
        && !text.contains([':', '*', '?', '[', '^', '~'])
        && !text.contains("..");
    if is_name { Ok(text.into()) } else { Err("git allows no such name".into()) }
}
