//! The writes that `hf-hub` makes: it creates repositories, and commits where the Hub takes LFS files over Xet.

use enginery_artifact::Journal;
use enginery_base::error::{Error, ErrorClass, Result};
use hf_hub::progress::{ProgressEvent, ProgressHandler, UploadEvent};
use hf_hub::repository::CommitOperation;
use hf_hub::{HFError, RepoTypeModel};
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};

use crate::client::Client;
use crate::errors::unreadable_reply;
use crate::relay::Relay;
use crate::xet_transfer::check_cas_url;

pub struct CommitRequest {
    pub operations: Vec<CommitOperation>,
    pub summary: String,
    pub branch: &'static str,
    pub parent: Option<String>,
}

pub async fn create_repo(client: &Client, repo: &str, private: bool, journal: &Journal) -> Result<()> {
    let relay = Relay::start(client, repo, journal, Box::new(check_reply)).await?;
    let hf_client = relay.hf_client();
    let request = hf_client.create_repository().repo_id(repo).repo_type(RepoTypeModel).private(private);
    let result = relay.run(request.send()).await.map_err(|error| error.for_write(repo))?;
    result.map_err(explain_error)?;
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
    let relay = Relay::start(client, repo, journal, Box::new(check_reply)).await?;
    let model = relay.hf_client().model(owner, name);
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
    let task_result = relay.run(task).await.map_err(|error| error.for_write(repo))?;
    let commit = task_result?.map_err(explain_error)?;
    commit.commit_oid.ok_or_else(|| unreadable_reply("the commit"))
}

/// Parses a reply for `hf-hub`, which would use any address of a Xet server without checking it.
fn check_reply(body: &[u8]) -> Result<Value> {
    let reply: Value = serde_json::from_slice(body).map_err(|_| unreadable_reply("a write"))?;
    if let Some(cas_url) = reply["casUrl"].as_str() {
        check_cas_url(cas_url)?;
    }
    Ok(reply)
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

/// Gives an error of `hf-hub` a class and a hint. The Hub's refusals do not come here, since the relay reports them.
fn explain_error(error: HFError) -> Error {
    match error {
        HFError::Xet { source, .. } => {
            let message = format!("the transfer over Xet failed: {:.300}", source.to_string());
            Error::new(ErrorClass::Unreachable, message, "check the network and HF_ENDPOINT")
        }
        HFError::Io(cause) => Error::new(
            ErrorClass::Retry,
            format!("a file cannot be uploaded: {cause}"),
            "if this repeats, check the disk",
        ),
        _ => unreadable_reply("a write"),
    }
}
