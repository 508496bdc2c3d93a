//! What `plan --against` compares with: a commit, a repository's default branch, or a running daemon.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use enginery_base::digests::Digests;
use enginery_base::error::{Class, Error, Result};
use enginery_base::state::private;
use enginery_controller::source::git::{Address, Git, Repository};
use enginery_controller::source::{Snapshot, Wanted, settle};
use enginery_spec::{Outline, Selector};
use reqwest::Method;

use crate::api::{Outlined, Specs};
use crate::cli::remote::Remote;

pub struct Base {
    pub specs: BTreeMap<String, Outlined>,
    pub selectors: Vec<Selector>,
    /// The specs as they are now, before any is selected.
    pub now: Snapshot,
}

/// The specs in files and folders, as one daemon would see them. `commit` confines them as git does.
fn read(paths: &[PathBuf], commit: Option<&Path>) -> Snapshot {
    let mut all = Snapshot::default();
    for (index, path) in paths.iter().enumerate().filter(|(_, path)| path.exists()) {
        let found = if path.is_dir() {
            commit.map_or_else(|| Snapshot::read(path), |commit| Snapshot::of_commit(path, commit))
        } else {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            Snapshot {
                files: [(name.clone(), enginery_spec::read(path, &name, commit))].into(),
                ..Snapshot::default()
            }
        };
        // The first path's files go by the names that a daemon has for them.
        let within = if index == 0 { String::new() } else { format!("/{index}/") };
        all.files.extend(found.files.into_iter().map(|(file, specs)| (format!("{within}{file}"), specs)));
        all.stray.extend(found.unreadable.into_values());
    }
    all
}

/// The one work tree that holds all, and each path within it.
async fn in_one_work_tree(paths: &[PathBuf]) -> Result<(PathBuf, Vec<PathBuf>)> {
    let (mut top, mut all) = (None, Vec::new());
    for path in paths {
        let (own, within) = in_work_tree(path).await?;
        if *top.get_or_insert(own.clone()) != own {
            return Err(Error::usage("the specs are in several repositories", "compare one at a time"));
        }
        all.push(within);
    }
    Ok((top.unwrap_or_default(), all))
}

fn read_within(top: &Path, paths: &[PathBuf]) -> Snapshot {
    read(&paths.iter().map(|path| top.join(path)).collect::<Vec<_>>(), Some(top))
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

pub async fn find(base: &str, paths: &[PathBuf], selectors: &[Selector], digests: &Digests) -> Result<Base> {
    let tree = in_one_work_tree(paths).await;
    if base.starts_with("http") && base.contains("://") && !base.trim_end_matches('/').ends_with(".git") {
        let daemon = Remote::new(Some(base))?;
        // A git host must not be sent the daemon's key.
        if daemon.is_daemon().await? {
            let Specs { specs, source } = daemon.ask_at_length(daemon.api(Method::GET, &["specs"])).await?;
            let theirs = source.select.iter().filter_map(|selector| selector.parse().ok());
            let selectors = if selectors.is_empty() { theirs.collect() } else { selectors.to_vec() };
            let tree = tree.ok().filter(|_| source.reference.is_some());
            let now = tree.map_or_else(|| read(paths, None), |(top, within)| read_within(&top, &within));
            return Ok(Base { specs, selectors, now });
        }
    }
    let (top, within) = tree?;
    let scratch = private::temporary_folder()?;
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
        export(&top, base, &folder).await?
    };
    let mut specs = BTreeMap::new();
    for (name, wanted) in settle(&read_within(&files, &within).select(selectors, &[]), &[]).0 {
        let (place, keys) = match wanted {
            Wanted::Valid(job) => (job.place.clone(), Outline::of(&job, digests).await?),
            Wanted::Broken { place, .. } => (place, Outline::default()),
            Wanted::Unchanged => continue,
        };
        specs.insert(name, Outlined { file: place.file, keys });
    }
    Ok(Base { specs, selectors: selectors.to_vec(), now: read_within(&top, &within) })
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
