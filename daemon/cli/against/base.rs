//! What `plan --against` compares with: a commit, a repository's default branch, or a running daemon.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use reqwest::Method;

use crate::api::Specs;
use crate::build::Digests;
use crate::cli::remote::Remote;
use crate::error::{Class, Error, Result};
use crate::source::git::{Address, Git, Repository};
use crate::source::{Snapshot, Wanted, settle};
use crate::spec::{self, Outline, Selector};

/// The specs in files and folders, as one daemon would see them. `commit` confines them as git does.
pub fn read(paths: &[PathBuf], commit: Option<&Path>) -> Snapshot {
    let mut all = Snapshot::default();
    for path in paths.iter().filter(|path| path.exists()) {
        let shown =
            commit.and_then(|commit| path.strip_prefix(commit).ok()).unwrap_or(path).display().to_string();
        if !path.is_dir() {
            all.files.insert(shown.clone(), spec::read(path, &shown, commit));
            continue;
        }
        let found = commit.map_or_else(|| Snapshot::read(path), |commit| Snapshot::of_commit(path, commit));
        all.files.extend(found.files.into_iter().map(|(file, specs)| (format!("{shown}/{file}"), specs)));
        all.stray.extend(found.unreadable.into_values());
    }
    all
}

/// The work tree that holds `path`, and the path within it. The last spec may have taken its folder with it.
async fn in_work_tree(path: &Path) -> Result<(PathBuf, PathBuf)> {
    let path = std::path::absolute(path).map_err(Error::io(path))?;
    let folder = path.ancestors().find(|folder| folder.is_dir()).unwrap_or(&path);
    let outside = || {
        Error::usage(
            format!("{} is not in a git work tree", path.display()),
            "run this in a checkout, or give a daemon's URL",
        )
    };
    let top = Git::new().option("-C", folder).run(&["rev-parse", "--show-toplevel"]).await;
    let top = Path::new(&top.map_err(|error| if error.class == Class::Usage { error } else { outside() })?)
        .canonicalize()
        .map_err(|_| outside())?;
    let real =
        folder.canonicalize().map_err(Error::io(folder))?.join(path.strip_prefix(folder).unwrap_or(&path));
    let within = real.strip_prefix(&top).map_err(|_| outside())?.components().collect();
    Ok((top, within))
}

pub async fn outlines(
    base: &str,
    paths: &[PathBuf],
    selectors: &[Selector],
    digests: &Digests,
) -> Result<BTreeMap<String, Outline>> {
    if base.starts_with("http") && base.contains("://") && !base.trim_end_matches('/').ends_with(".git") {
        let daemon = Remote::new(Some(base))?;
        return Ok(daemon.ask_at_length::<Specs>(daemon.api(Method::GET, &["specs"])).await?.specs);
    }
    let mut trees = Vec::new();
    for path in paths {
        trees.push(in_work_tree(path).await?);
    }
    let top = &trees[0].0;
    if trees.iter().any(|(other, _)| other != top) {
        return Err(Error::usage("the specs are in several repositories", "compare one at a time"));
    }

    let scratch = tempfile::tempdir().map_err(Error::io(&std::env::temp_dir()))?;
    let folder = scratch.path().canonicalize().map_err(Error::io(scratch.path()))?;
    let files = if base.contains("://") || (base.contains('@') && Address::is_one(base)) {
        let repository = Repository {
            address: Address::new(base)?,
            reference: "HEAD".into(),
            subfolder: PathBuf::new(),
            folder,
        };
        repository.read().await.map(|_| repository.files())?
    } else {
        export(top, base, &folder).await?
    };
    let paths: Vec<PathBuf> = trees.iter().map(|(_, within)| files.join(within)).collect();
    let mut outlines = BTreeMap::new();
    for (name, wanted) in settle(&read(&paths, Some(&files)).select(selectors, &[]), &[]).0 {
        let outline = if let Wanted::Valid(job) = wanted {
            Outline::of(&job, digests).await?
        } else {
            Outline::default()
        };
        outlines.insert(name, outline);
    }
    Ok(outlines)
}

/// Writes a commit's files aside, through an index of its own: the user's checkout is not touched.
async fn export(top: &Path, reference: &str, folder: &Path) -> Result<PathBuf> {
    let git = || Git::new().option("-C", top);
    let commit = git()
        .run(&["rev-parse", "--verify", "--quiet", "--end-of-options", &format!("{reference}^{{commit}}")])
        .await;
    let commit = commit.map_err(|_| {
        let hint = "name a branch, a tag or a commit, and fetch it first in a shallow checkout; a daemon's URL starts with http://";
        Error::usage(format!("the repository has no `{reference}`"), hint)
    })?;
    let files = folder.join("files");
    std::fs::create_dir(&files).map_err(Error::io(&files))?;
    let aside = git()
        .option("--work-tree", &files)
        .option("-c", "core.sparseCheckout=false")
        .with_index(&folder.join("index"));
    aside.run(&["read-tree", "--reset", "-u", "--no-recurse-submodules", &commit]).await?;
    Ok(files)
}
