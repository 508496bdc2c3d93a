//! The writes that `hf-hub` makes: it creates repositories, and commits where the Hub takes LFS files over Xet.

use enginery_artifact::Journal;
use enginery_base::error::{Error, ErrorClass, Result};
use hf_hub::progress::{ProgressEvent, ProgressHandler, UploadEvent};
use hf_hub::repository::CommitOperation;
use hf_hub::{HFError, RepoTypeModel};
use reqwest::StatusCode;
use tokio::runtime::{Builder, Runtime};

use crate::client::Client;
use crate::errors::{unreadable_reply, write_denied};
use crate::reply::describe_network_error;

pub struct CommitRequest {
    pub operations: Vec<CommitOperation>,
    pub summary: String,
    pub branch: &'static str,
    pub parent: Option<String>,
}

pub async fn create_repo(client: &Client, repo: &str, private: bool) -> Result<()> {
    let hf_client = client.hf_hub_client()?;
    let request = hf_client.create_repository().repo_id(repo).repo_type(RepoTypeModel).private(private);
    request.send().await.map_err(|error| explain_error(error, repo))?;
    Ok(())
}

/// Uploads the large files over Xet, commits, and returns the commit's id.
pub async fn create_commit(
    client: &Client,
    repo: &str,
    request: CommitRequest,
    journal: &Journal,
) -> Result<String> {
    let (owner, name) = hf_hub::split_id(repo);
    let model = client.hf_hub_client()?.model(owner, name);
    let progress = JournalProgress(journal.clone());
    let runtime = CancellableRuntime::start()?;
    let task = runtime.handle().spawn(async move {
        model
            .create_commit()
            .operations(request.operations)
            .commit_message(request.summary)
            .revision(request.branch)
            .maybe_parent_commit(request.parent)
            .progress(progress)
            .send()
            .await
    });
    let commit = task.await?.map_err(|error| explain_error(error, repo))?;
    commit.commit_oid.ok_or_else(|| unreadable_reply("the commit"))
}

/// A runtime whose tasks all end when it is dropped. `hf-hub` spawns tasks for an upload that it never cancels, so
/// on the process's own runtime they would outlive a failed or cancelled build.
struct CancellableRuntime(Option<Runtime>);

impl CancellableRuntime {
    fn start() -> Result<Self> {
        let runtime = Builder::new_multi_thread().enable_all().build().map_err(|cause| {
            let message = format!("no threads can be started for the upload: {cause}");
            Error::new(ErrorClass::Retry, message, "check the limits on threads and open files")
        })?;
        Ok(Self(Some(runtime)))
    }

    fn handle(&self) -> &tokio::runtime::Handle {
        self.0.as_ref().expect("only `drop` takes the runtime").handle()
    }
}

impl Drop for CancellableRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

struct JournalProgress(Journal);

impl ProgressHandler for JournalProgress {
    fn on_progress(&self, event: &ProgressEvent) {
        if let ProgressEvent::Upload(UploadEvent::Progress { bytes_completed, total_bytes, .. }) = event
            && *total_bytes > 0
        {
            self.0.progress(*bytes_completed, *total_bytes);
        }
    }
}

/// Gives an error of `hf-hub` a class and a hint. The library's own messages for HTTP errors are not used, because they
/// quote URLs and the Hub's replies.
fn explain_error(error: HFError, repo: &str) -> Error {
    let outage =
        |message: String| Error::new(ErrorClass::Unreachable, message, "check the network and HF_ENDPOINT");
    match error {
        HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. } => {
            write_denied(repo)
        }
        HFError::RateLimited { .. } => {
            Error::new(ErrorClass::Unreachable, "the Hub limits our rate (429)", "try again later")
        }
        HFError::Http { context } | HFError::Conflict { context } => {
            let message = format!("the Hub answered {} for `{repo}`", context.status);
            if context.status == StatusCode::NOT_FOUND {
                write_denied(repo)
            } else if context.status.is_server_error() || context.status == StatusCode::REQUEST_TIMEOUT {
                outage(message)
            } else {
                Error::new(ErrorClass::Retry, message, "if this repeats, check HF_ENDPOINT and any proxy")
            }
        }
        HFError::Request { source, .. } if !source.is_decode() => {
            outage(format!("the Hub cannot be reached: {}", describe_network_error(source)))
        }
        HFError::Xet { source, .. } => {
            outage(format!("the transfer over Xet failed: {:.300}", source.to_string()))
        }
        HFError::Io(cause) => Error::new(
            ErrorClass::Retry,
            format!("a file cannot be uploaded: {cause}"),
            "if this repeats, check the disk",
        ),
        _ => unreadable_reply("a write"),
    }
}
