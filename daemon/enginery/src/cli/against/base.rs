//! What `plan --against` compares with: a commit, a repository's default branch, or a running daemon.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use enginery_base::digests::DigestCache;
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::private;
use enginery_controller::source::git::{GitAddress, GitCommand, Repository};
use enginery_controller::source::{DesiredJob, SourceSnapshot, resolve_jobs};
use enginery_spec::{Outline, Selector};
use reqwest::Method;

use crate::api::{OutlinedSpec, SpecList};
use crate::cli::daemon_client::DaemonClient;

/// The two sides of a comparison.
pub struct ComparisonInput {
    /// The specs to compare with, by their jobs' names.
    pub old_specs: BTreeMap<String, OutlinedSpec>,
    pub selectors: Vec<Selector>,
    /// The specs as they are now, before any is selected.
    pub new_specs: SourceSnapshot,
}

/// The git work tree that holds the specs.
struct WorkTree {
    root: PathBuf,
    /// The specs' files and folders, relative to the root.
    spec_paths: Vec<PathBuf>,
}

impl WorkTree {
    async fn find(paths: &[PathBuf]) -> Result<Self> {
        let mut common_root = None;
        let mut spec_paths = Vec::new();
        for path in paths {
            let (root, relative_path) = locate_in_work_tree(path).await?;
            if common_root.as_ref().is_some_and(|common| *common != root) {
                return Err(Error::usage("the specs are in several repositories", "compare one at a time"));
            }
            common_root = Some(root);
            spec_paths.push(relative_path);
        }
        Ok(Self { root: common_root.unwrap_or_default(), spec_paths })
    }

    /// Reads the specs at the same paths in `checkout`, which is this work tree or another commit's files.
    fn read_specs_in(&self, checkout: &Path) -> SourceSnapshot {
        let paths: Vec<_> = self.spec_paths.iter().map(|path| checkout.join(path)).collect();
        read_specs(&paths, Some(checkout))
    }
}

/// Reads the specs in files and folders, as one daemon would see them. With a `checkout`, they may name no file outside
/// of it, as with a git source.
fn read_specs(paths: &[PathBuf], checkout: Option<&Path>) -> SourceSnapshot {
    let mut merged = SourceSnapshot::default();
    for (index, path) in paths.iter().enumerate() {
        if !path.exists() {
            continue;
        }
        let snapshot = read_path(path, checkout);
        // The first path's files keep the names that a daemon has for them. The others get a prefix, so that none clash.
        let prefix = if index == 0 { String::new() } else { format!("/{index}/") };
        for (file, specs) in snapshot.files {
            merged.files.insert(format!("{prefix}{file}"), specs);
        }
        merged.stray_problems.extend(snapshot.unreadable.into_values());
    }
    merged
}

fn read_path(path: &Path, checkout: Option<&Path>) -> SourceSnapshot {
    if !path.is_dir() {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let specs = enginery_spec::read_spec_file(path, &name, checkout);
        return SourceSnapshot { files: [(name, specs)].into(), ..SourceSnapshot::default() };
    }
    match checkout {
        Some(checkout) => SourceSnapshot::read_checkout(path, checkout),
        None => SourceSnapshot::read(path),
    }
}

/// Returns the root of the work tree that holds `path`, and the path relative to it.
async fn locate_in_work_tree(path: &Path) -> Result<(PathBuf, PathBuf)> {
    let path = std::path::absolute(path).map_err(Error::io(path))?;
    let not_in_git = || {
        Error::usage(
            format!("{} is not in a git work tree", path.display()),
            "run this in a checkout, or give a daemon's URL",
        )
    };
    // The path need not exist: removing the last spec may have removed its folder too.
    let existing_folder = path.ancestors().find(|folder| folder.is_dir()).unwrap_or(&path);
    let root =
        match GitCommand::new().option("-C", existing_folder).run(&["rev-parse", "--show-toplevel"]).await {
            Ok(root) => Path::new(&root).canonicalize().map_err(|_| not_in_git())?,
            // This is the error for a machine without git.
            Err(error) if error.class == ErrorClass::Usage => return Err(error),
            Err(_) => return Err(not_in_git()),
        };
    let rest = path.strip_prefix(existing_folder).unwrap_or(&path);
    let real_path = existing_folder.canonicalize().map_err(Error::io(existing_folder))?.join(rest);
    let relative_path = real_path.strip_prefix(&root).map_err(|_| not_in_git())?.components().collect();
    Ok((root, relative_path))
}

/// Reads both sides. `against` is a daemon's URL, a repository's address, or a reference in the specs' own repository.
pub async fn read_both_sides(
    against: &str,
    paths: &[PathBuf],
    selectors: &[Selector],
    digests: &DigestCache,
) -> Result<ComparisonInput> {
    let work_tree = WorkTree::find(paths).await;
    let may_be_daemon = against.starts_with("http")
        && against.contains("://")
        && !against.trim_end_matches('/').ends_with(".git");
    if may_be_daemon {
        let daemon = DaemonClient::new(Some(against))?;
        // The address may also be a git host's, which must not be sent the daemon's key.
        if daemon.is_daemon().await? {
            return compare_with_daemon(&daemon, paths, work_tree.ok(), selectors).await;
        }
    }
    compare_with_commit(against, &work_tree?, selectors, digests).await
}

async fn compare_with_daemon(
    daemon: &DaemonClient,
    paths: &[PathBuf],
    work_tree: Option<WorkTree>,
    selectors: &[Selector],
) -> Result<ComparisonInput> {
    let SpecList { specs, source } =
        daemon.fetch_json_without_timeout(daemon.api_request(Method::GET, &["specs"])).await?;
    let selectors = if selectors.is_empty() {
        source.select.iter().filter_map(|selector| selector.parse().ok()).collect()
    } else {
        selectors.to_vec()
    };
    let daemon_follows_git = source.reference.is_some();
    let new_specs = match work_tree {
        Some(work_tree) if daemon_follows_git => work_tree.read_specs_in(&work_tree.root),
        _ => read_specs(paths, None),
    };
    Ok(ComparisonInput { old_specs: specs, selectors, new_specs })
}

async fn compare_with_commit(
    against: &str,
    work_tree: &WorkTree,
    selectors: &[Selector],
    digests: &DigestCache,
) -> Result<ComparisonInput> {
    let temporary = private::temporary_folder()?;
    let folder = temporary.path().canonicalize().map_err(Error::io(temporary.path()))?;
    let is_repository =
        against.contains("://") || (against.contains('@') && GitAddress::is_git_address(against));
    let old_checkout = if is_repository {
        let repository = Repository {
            address: GitAddress::new(against)?,
            reference: "HEAD".into(),
            subfolder: PathBuf::new(),
            folder,
        };
        repository.read().await?;
        repository.checkout_folder()
    } else {
        check_out_copy(&work_tree.root, against, &folder).await?
    };

    // The old commit is read as a daemon without any earlier jobs would read it. Its own problems do not matter here.
    let old_snapshot = work_tree.read_specs_in(&old_checkout).select(selectors, &[]);
    let (old_jobs, _) = resolve_jobs(&old_snapshot, &[]);
    let mut specs = BTreeMap::new();
    for (name, wanted) in old_jobs {
        let spec = match wanted {
            DesiredJob::Valid(job) => OutlinedSpec {
                file: job.location.file.clone(),
                keys: Outline::from_job(&job, digests).await?,
            },
            DesiredJob::Broken { place, .. } => OutlinedSpec { file: place.file, keys: Outline::default() },
            // This cannot happen: only a known job can be unchanged, and none was passed.
            DesiredJob::Unchanged => continue,
        };
        specs.insert(name, spec);
    }
    Ok(ComparisonInput {
        old_specs: specs,
        selectors: selectors.to_vec(),
        new_specs: work_tree.read_specs_in(&work_tree.root),
    })
}

/// Writes a commit's files into `folder`, and returns where they are. It uses an index of its own, so the user's checkout
/// is not touched.
async fn check_out_copy(repository: &Path, reference: &str, folder: &Path) -> Result<PathBuf> {
    let git = || GitCommand::new().option("-C", repository);
    let revision = format!("{reference}^{{commit}}");
    let Ok(commit) = git().run(&["rev-parse", "--verify", "--quiet", "--end-of-options", &revision]).await
    else {
        let hint = "name a branch, a tag or a commit, and fetch it first in a shallow checkout; a daemon's URL starts with http://";
        return Err(Error::usage(format!("the repository has no `{reference}`"), hint));
    };
    let files = folder.join("files");
    std::fs::create_dir(&files).map_err(Error::io(&files))?;
    git()
        .option("--work-tree", &files)
        .option("-c", "core.sparseCheckout=false")
        .with_index(&folder.join("index"))
        .run(&["read-tree", "--reset", "-u", "--no-recurse-submodules", &commit])
        .await?;
    Ok(files)
}
