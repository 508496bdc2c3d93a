//! Transfers one file over the Xet protocol.
//!
//! Xet stores files as deduplicated chunks on servers of their own. The Hub names such a server and issues a
//! short-lived access token for it, so the user's token goes to the Hub alone.
//!
//! This calls `hf-xet` directly. Through `hf-hub` 1.0, a download could not resume, an upload would not return the hash
//! that a Xet-only repository needs for its commit, and neither could be given timeouts or be cancelled.

use std::path::Path;
use std::time::Duration;

use enginery_artifact::{HubPin, Journal};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::http;
use reqwest::Url;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use serde::Deserialize;
use xet::XetError;
use xet::xet_session::{Sha256Policy, XetConfig, XetFileInfo, XetSession, XetSessionBuilder};

use crate::client::{Client, MAX_ATTEMPTS, RequestError, UPLOAD_READ_TIMEOUT};
use crate::errors::unreadable_reply;
use crate::partial_file::{OnProgress, PartialFile};
use crate::reply::read_json;

const FIRST_RETRY_DELAY: Duration = Duration::from_millis(500);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// The name of the request for access in error messages.
const TOKEN_REQUEST: &str = "a request for a Xet token";

/// The environment variables, with their values, that a process sets for the sessions that `hf-hub` starts, since those
/// can be configured in no other way. Like our own sessions, they then send no telemetry and record each stored block.
pub const XET_VARIABLES: [(&str, &str); 2] =
    [("HF_HUB_DISABLE_TELEMETRY", "1"), ("HF_XET_DATA_SESSION_XORB_METADATA_FLUSH_MAX_COUNT", "1")];

/// The Hub's permission to use its Xet storage for one repository.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct XetAccess {
    /// The address of the content-addressed storage (CAS) server.
    cas_url: String,
    access_token: String,
    /// The token's expiry, in seconds since the Unix epoch.
    exp: u64,
    /// `hf-xet` renews the token from this URL, with these headers, when a transfer outlasts it.
    #[serde(skip)]
    refresh_url: String,
    #[serde(skip)]
    refresh_headers: HeaderMap,
}

impl XetAccess {
    pub async fn for_writing(client: &Client, repo: &str, branch: &str, journal: &Journal) -> Result<Self> {
        let token_url = client.api_url(repo, "xet-write-token", branch);
        Self::request(client, token_url, repo, journal).await.map_err(|error| error.for_write(repo))
    }

    async fn for_reading(client: &Client, pin: &HubPin, journal: &Journal) -> Result<Self> {
        let token_url = client.api_url(&pin.repo, "xet-read-token", &pin.commit);
        Self::request(client, token_url, &pin.repo, journal).await.map_err(|error| match error {
            RequestError::NotFound => {
                Error::new(ErrorClass::Retry, "the Hub offers no Xet", "check HF_ENDPOINT")
            }
            RequestError::Other(error) => error,
        })
    }

    async fn request(
        client: &Client,
        mut token_url: Url,
        repo: &str,
        journal: &Journal,
    ) -> Result<Self, RequestError> {
        let reply = client.get(&token_url, None, repo, journal).await?;
        let mut access: Self = read_json(reply, TOKEN_REQUEST).await?;
        check_cas_url(&access.cas_url)?;
        // `hf-xet` may log the URL, so it does not get a password that `HF_ENDPOINT` holds.
        let _ = token_url.set_username("");
        let _ = token_url.set_password(None);
        access.refresh_url = token_url.into();
        if let Some(token) = client.token()
            && let Ok(mut authorization) = HeaderValue::from_str(&format!("Bearer {}", token.expose()))
        {
            authorization.set_sensitive(true);
            access.refresh_headers.insert(AUTHORIZATION, authorization);
        }
        Ok(access)
    }
}

/// Requires an HTTP address, because `hf-xet` would take one such as `local://PATH` for a folder on this machine.
pub fn check_cas_url(cas_url: &str) -> Result<()> {
    match http::parse_http_url(cas_url) {
        Ok(_) => Ok(()),
        Err(_) => Err(unreadable_reply(TOKEN_REQUEST)),
    }
}

/// A session of `hf-xet` whose background tasks end when it is dropped, as happens when a build is cancelled.
struct CancellableSession(XetSession);

impl CancellableSession {
    /// `hf-xet` keeps what it knows about stored chunks in `work_folder`.
    fn start(work_folder: &Path, connect_timeout: Duration, read_timeout: Duration) -> Result<Self> {
        http::install_crypto_provider();
        let mut config = XetConfig::new();
        config.telemetry.enabled = false;
        config.client.connect_timeout = connect_timeout;
        config.client.read_timeout = read_timeout;
        // `hf-xet` counts the attempts after the first.
        config.client.retry_max_attempts = MAX_ATTEMPTS as usize - 1;
        config.client.retry_base_delay = FIRST_RETRY_DELAY;
        config.client.retry_max_duration = MAX_RETRY_DELAY;
        // Each block of chunks is recorded as soon as it is stored, so that a resumed upload repeats none.
        config.data.session_xorb_metadata_flush_max_count = 1;
        let builder = XetSessionBuilder::new_with_config(config).with_cache_dir(work_folder);
        builder.build().map(Self).map_err(transfer_error)
    }
}

impl Drop for CancellableSession {
    fn drop(&mut self) {
        // A drop has no way to report a failure.
        let _ = self.0.abort();
    }
}

/// Appends to `partial` what it still lacks of the pin's file `name`. The caller verifies the content.
pub async fn download(
    client: &Client,
    pin: &HubPin,
    name: &str,
    hash: &str,
    partial: &mut PartialFile<'_>,
    journal: &Journal,
) -> Result<()> {
    let access = XetAccess::for_reading(client, pin, journal).await?;
    // `hf-xet` needs a folder that it can write to, although a download leaves nothing there that is worth keeping.
    let work_folder = tempfile::tempdir().map_err(Error::io(&std::env::temp_dir()))?;
    let session =
        CancellableSession::start(work_folder.path(), client.idle_timeout(), client.idle_timeout())?;
    let group_builder = session.0.new_download_stream_group().map_err(transfer_error)?;
    let group_builder = group_builder
        .with_endpoint(access.cas_url)
        .with_token_info(access.access_token, access.exp)
        .with_token_refresh_url(access.refresh_url, access.refresh_headers);
    let group = group_builder.build().await.map_err(transfer_error)?;

    let size = pin.files[name].size;
    let file_info = XetFileInfo::new(hash.into(), size);
    let missing_range = partial.length()..size;
    let mut stream = group.download_stream(file_info, Some(missing_range)).await.map_err(transfer_error)?;
    while let Some(bytes) = stream.next().await.map_err(transfer_error)? {
        partial.append(&bytes).await?;
    }
    partial.require_length(size)
}

/// Stores a file, and returns its Xet hash and the SHA-256 of the bytes that were read. An upload that broke off
/// resumes if it is given the same `work_folder`.
pub async fn upload(
    client: &Client,
    access: XetAccess,
    path: &Path,
    work_folder: &Path,
    on_progress: OnProgress<'_>,
) -> Result<XetFileInfo> {
    let session = CancellableSession::start(work_folder, client.idle_timeout(), UPLOAD_READ_TIMEOUT)?;
    let commit_builder = session.0.new_upload_commit().map_err(transfer_error)?;
    let commit_builder = commit_builder
        .with_endpoint(access.cas_url)
        .with_token_info(access.access_token, access.exp)
        .with_token_refresh_url(access.refresh_url, access.refresh_headers);
    // This is Xet's own kind of commit, which makes the file known to the storage. It changes no repository.
    let commit = commit_builder.build().await.map_err(transfer_error)?;

    let mut transfer = Box::pin(async {
        let file_upload = commit.upload_from_path(path.into(), Sha256Policy::Compute).await?;
        let metadata = file_upload.finalize_ingestion().await?;
        commit.commit().await?;
        Ok(metadata.xet_info)
    });
    loop {
        tokio::select! {
            result = &mut transfer => return result.map_err(transfer_error),
            () = tokio::time::sleep(PROGRESS_INTERVAL) => on_progress(commit.progress().total_bytes_completed),
        }
    }
}

fn transfer_error(error: XetError) -> Error {
    let class = match error {
        XetError::Network(_) | XetError::Timeout(_) | XetError::RateLimited(_) | XetError::ServerError(_) => {
            ErrorClass::Unreachable
        }
        // The token could not be renewed. The next attempt asks the Hub itself, and reports a refusal properly.
        XetError::Authentication(_) => ErrorClass::Unreachable,
        // A background task failed, of which `hf-xet` keeps only the message. These tasks send the requests, so the
        // network is the likely cause.
        XetError::TaskError(_) | XetError::PreviousTaskError(_) => ErrorClass::Unreachable,
        _ => ErrorClass::Retry,
    };
    let message = format!("the transfer over Xet failed: {:.300}", error.to_string());
    Error::new(class, message, "check the network, and that it allows the hosts of the Hub's Xet storage")
}
