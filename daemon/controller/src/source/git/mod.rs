//! Follows a branch or tag of a git repository, in a private clone.

mod address;
mod command;

use std::fs;
use std::path::{Path, PathBuf};

use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::secrets::GIT_TOKEN;

pub use self::address::{GitAddress, WebLocation};
pub use self::command::GitCommand;
use super::snapshot::SourceSnapshot;

/// The ref in the clone that the followed branch or tag is fetched into.
const FETCHED_REF: &str = "refs/enginery/source";
const MAX_FILES: usize = 100_000;
const MAX_BYTES: u64 = 4 << 30;
const SHA256_HEX_DIGITS: usize = 64;

#[derive(Clone)]
pub struct Repository {
    pub address: GitAddress,
    /// The ref to follow, such as `HEAD`, `refs/heads/main` or `refs/tags/v1`.
    pub reference: String,
    /// The folder of specs within the commit.
    pub subfolder: PathBuf,
    /// The local folder that holds the bare clone in `clone/`, and the checkout in `files/`.
    pub folder: PathBuf,
}

impl Repository {
    /// Returns the specs of the commit that the remote has now.
    pub async fn read(&self) -> Result<SourceSnapshot> {
        let commit = self.update_or_clone_anew().await?;
        let files = self.checkout_folder().canonicalize().map_err(Error::io(&self.checkout_folder()))?;
        let root = files.join(&self.subfolder);
        let snapshot =
            tokio::task::spawn_blocking(move || SourceSnapshot::read_checkout(&root, &files)).await?;
        Ok(SourceSnapshot { commit: Some(commit), ..snapshot })
    }

    /// Whether `head` is `commit` or a descendant of it. `commit` may be abbreviated.
    pub async fn contains(&self, head: &str, commit: &str) -> bool {
        head.starts_with(commit)
            || self.local_git().run(&["merge-base", "--is-ancestor", commit, head]).await.is_ok()
    }

    /// Updates the clone, and replaces it if it seems broken. Returns the commit that is checked out.
    async fn update_or_clone_anew(&self) -> Result<String> {
        match self.update().await {
            Err(error) if error.class == ErrorClass::Retry => {}
            outcome => return outcome,
        }
        // A clone is thrown away only if the remote can give it again, and the failure repeats.
        self.remote_head().await?;
        match self.update().await {
            Err(error) if error.class == ErrorClass::Retry => {
                tracing::warn!("the clone is made anew: {error}")
            }
            outcome => return outcome,
        }
        // A file may lie where the folder should be. If that cannot be removed either, the update reports it.
        if fs::remove_dir_all(self.clone_folder()).is_err() {
            let _ = fs::remove_file(self.clone_folder());
        }
        self.update().await
    }

    /// Fetches the followed ref and checks it out. Returns its commit.
    async fn update(&self) -> Result<String> {
        let clone = self.clone_folder();
        if !clone.exists() {
            self.create_clone().await?;
        }
        let refspec = format!("+{}:{FETCHED_REF}", self.reference);
        let fetch =
            ["fetch", "--quiet", "--no-tags", "--no-recurse-submodules", "--", &self.address.url, &refspec];
        GitCommand::new().with_credentials(&self.address).option("--git-dir", &clone).run(&fetch).await?;
        let commit =
            self.local_git().run(&["rev-parse", "--verify", &format!("{FETCHED_REF}^{{commit}}")]).await?;
        self.check_out(&commit).await?;
        Ok(commit)
    }

    async fn create_clone(&self) -> Result<()> {
        // A clone must name its objects with the same hash function as the remote.
        let is_sha256 = self.remote_head().await?.len() == SHA256_HEX_DIGITS;
        fs::create_dir_all(&self.folder).map_err(Error::io(&self.folder))?;
        let mut init = vec!["init", "--quiet", "--bare", "--template="];
        if is_sha256 {
            init.push("--object-format=sha256");
        }
        self.local_git().run(&init).await.map(drop)
    }

    /// Checks out in place, so that a checkpoint that the commit does not touch keeps its modification times. This
    /// also undoes whatever was done to the files by hand.
    async fn check_out(&self, commit: &str) -> Result<()> {
        self.check_size(commit).await?;
        fs::create_dir_all(self.checkout_folder()).map_err(Error::io(&self.checkout_folder()))?;
        let git_in_checkout = || {
            self.local_git()
                .option("--work-tree", self.checkout_folder())
                .option("-C", self.checkout_folder())
        };
        git_in_checkout().run(&["read-tree", "--reset", "-u", commit]).await?;
        git_in_checkout().run(&["clean", "-ffdxq"]).await.map(drop)
    }

    async fn check_size(&self, commit: &str) -> Result<()> {
        let listing = self.local_git().run(&["ls-tree", "-r", "-l", commit]).await?;
        let mut total_bytes: u64 = 0;
        // A line has the mode, the type, the object, the size and the path. A submodule's size is `-`.
        for line in listing.lines() {
            let size = line.split_whitespace().nth(3).and_then(|size| size.parse().ok());
            total_bytes = total_bytes.saturating_add(size.unwrap_or(0));
        }
        if listing.lines().count() > MAX_FILES || total_bytes > MAX_BYTES {
            let message =
                format!("the commit has more than the limit of {MAX_FILES} files or {} GiB", MAX_BYTES >> 30);
            return Err(Error::stall(message, "keep the specs in a repository of their own"));
        }
        Ok(())
    }

    /// Asks the remote which object the followed ref points to.
    async fn remote_head(&self) -> Result<String> {
        let url = &self.address.url;
        let reference = &self.reference;
        let hint = format!(
            "check the address, the network, and {GIT_TOKEN} or the ssh key and known hosts; no job is removed meanwhile"
        );
        let listing =
            GitCommand::new().with_credentials(&self.address).run(&["ls-remote", "--", url, reference]).await;
        let listing = listing.map_err(|error| {
            let cause = error.to_string();
            Error::new(
                ErrorClass::Unreachable,
                format!("{url} cannot be read: {}", cause.trim_start_matches("git ls-remote: ")),
                hint,
            )
        })?;
        let head = listing.lines().find_map(|line| line.strip_suffix(reference)?.strip_suffix('\t'));
        let hint = "push it, or check --branch and --tag; no job is removed meanwhile";
        head.map(Into::into).ok_or_else(|| Error::stall(format!("{url} has no {reference}"), hint))
    }

    /// Returns a git command that works on the clone, and does not reach the remote.
    fn local_git(&self) -> GitCommand {
        GitCommand::new().without_user_config().option("--git-dir", self.clone_folder())
    }

    fn clone_folder(&self) -> PathBuf {
        self.folder.join("clone")
    }

    /// Returns the folder that the commit is checked out in.
    pub fn checkout_folder(&self) -> PathBuf {
        self.folder.join("files")
    }
}

/// Parses the option that names a folder within a commit.
pub fn parse_subfolder(text: &str) -> Result<PathBuf, String> {
    use std::path::Component::{CurDir, Normal};
    let parts = Path::new(text).components().filter(|part| *part != CurDir);
    if parts.clone().all(|part| matches!(part, Normal(_))) {
        Ok(parts.collect())
    } else {
        Err("name a folder within the repository, such as jobs".into())
    }
}

/// Parses an option that names a branch or a tag.
pub fn parse_reference_name(text: &str) -> Result<String, String> {
    let is_name = enginery_spec::is_revision(text)
        && !text.contains([':', '*', '?', '[', '^', '~'])
        && !text.contains("..");
    if is_name { Ok(text.into()) } else { Err("git allows no such name".into()) }
}
