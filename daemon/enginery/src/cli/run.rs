//! `enginery run`: puts the daemon together.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use bytesize::ByteSize;
use clap::Args;
use enginery_base::clock::parse_duration;
use enginery_base::error::{Error, Result};
use enginery_base::http::{self, AccessGuard, ShutdownSignals};
use enginery_base::secrets::{self, ADMIN_KEY, Secret, WEBHOOK_SECRET};
use enginery_base::state::StateFolder;
use enginery_base::{host, logging};
use enginery_build::{BuildConfig, BuildSetting};
use enginery_controller::outbox::{DaemonIdentity, Forge, GitHost, Outbox};
use enginery_controller::reconcile::{Daemon, DaemonSetup};
use enginery_controller::source::git::{self, GitAddress, GitCommand, Repository};
use enginery_controller::source::{FolderWatcher, SpecSource};
use enginery_controller::store::Store;
use enginery_executor::kubernetes::{Cluster, ClusterConfig};
use enginery_executor::{Executor, LocalExecutor};
use reqwest::Url;

use super::cluster::ClusterOptions;
use super::exit::CommandResult;
use super::listen::ListenOptions;
use super::options::BuildOptions;
use crate::{api, gateway, hooks, web};

const MIN_GIT_POLL: Duration = Duration::from_millis(100);
const DEFAULT_LOCAL_BUILDS: u16 = 1;
const DEFAULT_CLUSTER_BUILDS: u16 = 32;
/// No replica fits into less, so a smaller `--memory` means that the user forgot the unit.
const MIN_MEMORY: ByteSize = ByteSize::mib(64);

#[derive(Args)]
pub struct RunCommand {
    /// The folder of specs to watch, or a git repository's address
    #[arg(default_value = "jobs", value_name = "FOLDER_OR_GIT_URL")]
    source: String,
    /// A YAML file of these options; the command line and the environment win over it
    #[arg(long, value_name = "FILE", env = "ENGINERY_CONFIG")]
    config: Option<PathBuf>,
    #[command(flatten)]
    build_options: BuildOptions,
    /// How often to read the source even without a file event or a webhook
    #[arg(long, default_value = "1m", value_parser = parse_duration, value_name = "TIME")]
    poll: Duration,
    /// What runs the builds and the replicas
    #[arg(long, value_enum, default_value = "local", ignore_case = true, value_name = "KIND")]
    executor: ExecutorKind,
    /// How many builds may compile and validate at once [default: 1, or 32 in Kubernetes]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=256), value_name = "N")]
    builds: Option<u16>,
    /// The memory for all loaded models together, such as 16GiB [default: the machine's]
    #[arg(long, value_parser = parse_memory, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// How long engines and downloads that no job needs are kept
    #[arg(long, default_value = "7d", value_parser = parse_duration, value_name = "TIME")]
    retain: Duration,
    /// This daemon's name in commit statuses and webhooks, such as staging
    #[arg(long, value_parser = parse_daemon_name)]
    name: Option<String>,
    /// Where people reach the status page, for links to it
    #[arg(long, value_parser = http::parse_http_url, value_name = "URL")]
    public_url: Option<Url>,
    /// The form of the log on standard error
    #[arg(long, value_enum, default_value = "text", env = "ENGINERY_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: logging::LogFormat,
    #[command(flatten)]
    port: ListenOptions,
    #[command(flatten, next_help_heading = "For a git repository")]
    git: GitOptions,
    #[command(flatten, next_help_heading = "For Kubernetes")]
    cluster: ClusterOptions,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum ExecutorKind {
    Local,
    Kubernetes,
}

#[derive(Args, Default, PartialEq)]
struct GitOptions {
    /// The branch to follow [default: the repository's own default]
    #[arg(long, value_parser = git::parse_reference_name, conflicts_with = "tag")]
    branch: Option<String>,
    /// A tag to follow instead
    #[arg(long, value_parser = git::parse_reference_name)]
    tag: Option<String>,
    /// The folder of specs within the repository [default: all of it]
    #[arg(long, value_parser = git::parse_subfolder, value_name = "SUBFOLDER")]
    path: Option<PathBuf>,
    /// The kind of host to post commit statuses to [default: that of a public host, if there is a token]
    #[arg(long, value_enum, ignore_case = true, value_name = "HOST")]
    commit_status: Option<GitHost>,
    /// The root of that host's API, if the repository's address does not tell
    #[arg(long, value_parser = http::parse_http_url, value_name = "URL")]
    git_api: Option<Url>,
}

fn parse_memory(text: &str) -> Result<ByteSize, &'static str> {
    match text.parse::<ByteSize>() {
        Ok(size) if size >= MIN_MEMORY => Ok(size),
        _ => Err("write a size of at least 64MiB, such as 48GiB"),
    }
}

fn parse_daemon_name(text: &str) -> Result<String, &'static str> {
    if !enginery_spec::is_job_name(text) {
        return Err(enginery_spec::NAME_RULE);
    }
    Ok(text.into())
}

impl RunCommand {
    pub async fn run(self, json: bool) -> CommandResult {
        host::raise_open_file_limit();
        secrets::reload_on_sighup()?;
        let mut config = self.build_options.build_config()?;
        config.setting = BuildSetting::Daemon;
        let signals = ShutdownSignals::listen()?;

        // The options are checked first, so that a mistake in them takes neither the state folder nor the port.
        let pod_settings = self.pod_settings(&mut config)?;
        Store::refuse_newer(&config.state).await?;
        let source = self.source(&config.state).await?;
        let outbox = self.outbox(&source)?;
        let webhook_secret = Secret::from_environment(WEBHOOK_SECRET)?;

        let _state_lock = config.state.lock()?;
        let listener = self.port.bind()?;
        let guard = self.guard(listener.address())?;
        self.log_start(&source, &config.state);

        let cluster = self.join_cluster(&config, pod_settings).await?;
        let setup = DaemonSetup {
            state: config.state.clone(),
            hub: config.hub.clone(),
            artifacts: config.artifacts.clone(),
            digests: config.digests.clone(),
            executor: self.executor(&config, cluster.as_ref()),
            source,
            selectors: self.build_options.select.clone(),
            outbox,
            memory: self.memory_limit(),
            retain: self.retain,
        };
        let daemon = Daemon::start(setup).await?;
        // The sweep of unused pods ends at the first signal, before the daemon stops, so that pods outlive it.
        if let Some(cluster) = cluster {
            tokio::spawn(signals.drain.clone().run_until_cancelled_owned(cluster.sweep()));
        }

        let router = guard.protect(all_routes(&daemon, webhook_secret));
        self.port.announce(listener.address(), json);
        let serving = http::serve(listener, router, &signals, self.port.drain);
        tokio::join!(serving, stop_at_signal(&daemon, &signals));
        daemon.close().await;
        Ok(ExitCode::SUCCESS)
    }

    fn log_start(&self, source: &SpecSource, state: &StateFolder) {
        if let Some(file) = &self.config {
            tracing::info!("read the options in {}", file.display());
        }
        tracing::info!("watching {}; the state is in {}", source.name(), state.path().display());
    }

    /// Connects to Kubernetes, if there are settings for pods.
    async fn join_cluster(
        &self,
        config: &BuildConfig,
        pod_settings: Option<ClusterConfig>,
    ) -> Result<Option<Arc<Cluster>>> {
        let Some(pod_settings) = pod_settings else { return Ok(None) };
        let max_builds = self.builds.unwrap_or(DEFAULT_CLUSTER_BUILDS);
        let cluster = Cluster::join(config.clone(), pod_settings, max_builds.into()).await?;
        Ok(Some(cluster))
    }

    /// Builds and replicas run in the cluster if there is one, and else on this machine.
    fn executor(&self, config: &BuildConfig, cluster: Option<&Arc<Cluster>>) -> Executor {
        if let Some(cluster) = cluster {
            return Executor::new(cluster.clone());
        }
        let max_builds = self.builds.unwrap_or(DEFAULT_LOCAL_BUILDS);
        Executor::new(Arc::new(LocalExecutor::new(config.clone(), max_builds.into())))
    }

    /// Sets up the commit statuses and the webhooks that the daemon sends.
    fn outbox(&self, source: &SpecSource) -> Result<Outbox> {
        let forge = match source.repository() {
            Some(git) => {
                Forge::new(&git.address, &git.reference, self.git.commit_status, self.git.git_api.clone())?
            }
            None => None,
        };
        Outbox::new(DaemonIdentity { name: self.name.clone(), url: self.public_url.clone() }, forge)
    }

    /// Sets up the access checks, which also accept the host of `--public-url`.
    fn guard(&self, address: SocketAddr) -> Result<AccessGuard> {
        let mut access = self.port.access.clone();
        if let Some(public_host) = self.public_url.as_ref().and_then(Url::host_str) {
            access.allow_host.push(public_host.into());
        }
        let guard = AccessGuard::new(access, address)?.with_login_page(web::page);
        if guard.refuses_all_changes() {
            tracing::warn!(
                "{ADMIN_KEY} is not set, so `rollback`, `rebuild` and all other changes will be refused"
            );
        }
        Ok(guard)
    }

    /// Returns the bytes that all loaded models may take together.
    fn memory_limit(&self) -> u64 {
        let host_memory = host::total_memory();
        match self.memory {
            Some(size) => size.0,
            None if self.executor == ExecutorKind::Local && host_memory > 0 => host_memory,
            // There is no limit for pods, which do not use this machine's memory, nor if the machine's memory is
            // unknown and so reads as 0.
            None => u64::MAX,
        }
    }

    /// Checks that the options fit the executor, and returns the settings for pods if that is Kubernetes.
    fn pod_settings(&self, config: &mut BuildConfig) -> Result<Option<ClusterConfig>> {
        match self.executor {
            ExecutorKind::Local if self.cluster != ClusterOptions::default() => Err(Error::usage(
                "--pods and --namespace have no effect on this machine",
                "leave them out, or add --executor kubernetes",
            )),
            ExecutorKind::Local => Ok(None),
            ExecutorKind::Kubernetes if self.memory.is_some() => Err(Error::usage(
                "--memory has no effect in Kubernetes",
                "leave it out; a ResourceQuota limits the namespace",
            )),
            ExecutorKind::Kubernetes => self.cluster.pod_settings(config).map(Some),
        }
    }

    async fn source(&self, state: &StateFolder) -> Result<SpecSource> {
        if GitAddress::is_git_address(&self.source) {
            self.git_source(state).await
        } else {
            self.folder_source()
        }
    }

    fn folder_source(&self) -> Result<SpecSource> {
        let folder = Path::new(&self.source);
        if folder.is_file() {
            return Err(Error::usage(
                "the source must be a folder or a git repository",
                "name the folder that holds the specs",
            ));
        }
        if self.git != GitOptions::default() {
            let message = "--branch, --tag, --path, --commit-status and --git-api have no effect on a folder";
            return Err(Error::usage(message, "leave them out, or name the repository as file:///its/path"));
        }
        let folder = std::path::absolute(folder).map_err(Error::io(folder))?;
        Ok(SpecSource::Folder(FolderWatcher::new(folder, self.poll)))
    }

    async fn git_source(&self, state: &StateFolder) -> Result<SpecSource> {
        if self.poll < MIN_GIT_POLL {
            return Err(Error::usage(
                "--poll is too short for a repository",
                "use 1m, and a webhook for speed",
            ));
        }
        // This reports a missing `git` at the start, and not at the first poll.
        GitCommand::new().run(&["version"]).await?;
        let reference = match (&self.git.branch, &self.git.tag) {
            (Some(branch), _) => format!("refs/heads/{branch}"),
            (None, Some(tag)) => format!("refs/tags/{tag}"),
            (None, None) => "HEAD".into(),
        };
        let repository = Repository {
            address: GitAddress::new(&self.source)?,
            reference,
            subfolder: self.git.path.clone().unwrap_or_default(),
            folder: state.git(),
        };
        Ok(SpecSource::Git { repository, poll: self.poll, retry: None })
    }
}

/// The gateway, the admin API, the webhooks and the status page.
fn all_routes(daemon: &Arc<Daemon>, webhook_secret: Option<Secret>) -> Router {
    let routes = gateway::router()
        .merge(api::router())
        .merge(hooks::router(webhook_secret))
        .route("/", get(async || web::page()));
    http::with_fallbacks(routes.with_state(daemon.clone()))
}

async fn stop_at_signal(daemon: &Daemon, signals: &ShutdownSignals) {
    signals.drain.cancelled().await;
    tracing::info!("stopping; requests under way are finished first");
    daemon.stop().await;
}
