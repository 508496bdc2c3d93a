//! The artifact store that daemons share: a folder or an S3 bucket, with `engines/ID/DIGEST/FILE`.
//!
//! Beside the engines it holds notes, which are texts that a daemon and its pods pass to each other. Nothing that comes
//! back from the store is trusted before its digest is checked.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use enginery_base::engine_files::{MANIFEST, REPORT};
use enginery_base::error::{Error, ErrorClass, Result, root_cause};
use enginery_base::secrets::env_var;
use enginery_base::state::private;
use enginery_spec::EnginePin;
use futures_util::StreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{ClientOptions, GetResult, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::engine;
use crate::engine::PinnedManifest;
use crate::report::Report;

/// S3 takes 10,000 parts, so this allows files of 640 GiB.
const PART_BYTES: usize = 64 << 20;
const READ_BUFFER_BYTES: usize = 1 << 20;
/// The request for a pod's build is a note, and holds all the texts that its spec names.
pub const MAX_NOTE_BYTES: u64 = 256 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_CAUSE_CHARS: usize = 300;

/// A handle to the artifact store.
#[derive(Clone)]
pub struct ArtifactStore {
    store: Arc<dyn ObjectStore>,
    prefix: Key,
    /// The location as the user wrote it.
    pub location: String,
    /// The store's folder, or `None` for a bucket.
    pub folder: Option<PathBuf>,
}

impl ArtifactStore {
    /// `location` is `s3://bucket/prefix`, `file:///folder`, or a folder. Nothing is read or created yet.
    pub fn new(location: &str) -> Result<Self> {
        match location.split_once("://") {
            Some(("s3", path)) if !path.contains('@') => Self::in_bucket(location, path),
            Some(("file", path)) => Self::in_folder(location, Path::new(path)),
            None => Self::in_folder(location, Path::new(location)),
            Some(_) => Err(unusable_location("this kind of address is not supported")),
        }
    }

    fn in_bucket(location: &str, path: &str) -> Result<Self> {
        let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
        let store = s3_builder(bucket).build().map_err(unusable_location)?;
        Ok(Self {
            store: Arc::new(store),
            prefix: Key::parse(prefix).map_err(unusable_location)?,
            location: location.into(),
            folder: None,
        })
    }

    fn in_folder(location: &str, folder: &Path) -> Result<Self> {
        let folder = match folder.canonicalize() {
            Ok(existing) => existing,
            Err(_) => std::path::absolute(folder).map_err(Error::io(folder))?,
        };
        Ok(Self {
            store: Arc::new(LocalFileSystem::new()),
            prefix: Key::parse(folder.to_string_lossy()).map_err(unusable_location)?,
            location: location.into(),
            folder: Some(folder),
        })
    }

    /// A folder that the operator has made keeps its mode, as daemons of several users may share it.
    fn create_folder(&self) -> Result<()> {
        match &self.folder {
            Some(folder) => private::create_folder(folder).map_err(|cause| self.store_error(&cause)),
            None => Ok(()),
        }
    }

    fn engine_file_key(&self, pin: &EnginePin, name: &str) -> Key {
        self.key(&format!("engines/{}/{}/{name}", pin.id, pin.digest))
    }

    fn key(&self, path: &str) -> Key {
        self.prefix.parts().chain(path.split('/').map(Into::into)).collect()
    }

    /// Uploads an engine with its report. Files that the store has already are sent again only if `overwrite` is set.
    pub async fn put_engine(&self, folder: &Path, report: &Report, overwrite: bool) -> Result<()> {
        self.create_folder()?;
        let pin = engine::read_pin(folder)?;
        let is_stored = match self.store.head(&self.engine_file_key(&pin, MANIFEST)).await {
            Ok(_) => true,
            Err(object_store::Error::NotFound { .. }) => false,
            Err(cause) => return Err(self.store_error(&cause)),
        };
        // A stored report is replaced only by a pass of a gate that had the checkpoint. So a refusal under tighter
        // limits does not hide an earlier pass.
        if !is_stored || (report.verdict.passed && !report.is_adopted()) {
            for name in [&report.stored_name(), REPORT] {
                let json = serde_json::json!(report).to_string();
                let key = self.engine_file_key(&pin, name);
                self.store.put(&key, json.into()).await.map_err(|cause| self.store_error(&cause))?;
            }
        }
        if !is_stored || overwrite {
            self.put_files(folder, &report.engine_sha256).await?;
        }
        Ok(())
    }

    /// Uploads an engine's files, after checking that its weights are the gated ones.
    pub async fn put_files(&self, folder: &Path, gated_sha256: &str) -> Result<()> {
        let PinnedManifest { pin, manifest } = PinnedManifest::read(folder)?;
        let owned_folder = folder.to_owned();
        let gated_sha256 = gated_sha256.to_owned();
        tokio::task::spawn_blocking(move || engine::verify(&owned_folder, Some(&gated_sha256))).await??;
        for name in manifest.files.keys() {
            self.upload(&folder.join(name), self.engine_file_key(&pin, name)).await?;
        }
        // The manifest goes last, so that a reader finds the whole engine or none.
        self.upload(&folder.join(MANIFEST), self.engine_file_key(&pin, MANIFEST)).await
    }

    async fn upload(&self, path: &Path, key: Key) -> Result<()> {
        let mut file = tokio::fs::File::open(path).await.map_err(Error::io(path))?;
        let mut writer =
            BufWriter::with_capacity(self.store.clone(), key, PART_BYTES).with_max_concurrency(2);
        let mut buffer = vec![0; READ_BUFFER_BYTES];
        let error = loop {
            let count = match file.read(&mut buffer).await {
                Ok(0) => return writer.shutdown().await.map_err(|cause| self.store_error(&cause)),
                Ok(count) => count,
                Err(cause) => break Error::io(path)(cause),
            };
            if let Err(cause) = writer.put(buffer[..count].to_vec().into()).await {
                break self.store_error(&cause);
            }
        };
        // Without an abort, the bucket would keep the parts that it has got.
        let _ = writer.abort().await;
        Err(error)
    }

    /// Copies one file of an engine into `folder`. Returns false if the store has no file of that name.
    /// `progress` is called with the bytes so far and the total.
    pub async fn download(
        &self,
        pin: &EnginePin,
        name: &str,
        folder: &Path,
        max_bytes: u64,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<bool> {
        let Some(object) = self.open(&self.engine_file_key(pin, name)).await? else {
            return Ok(false);
        };
        let path = folder.join(name);
        let total_bytes = object.meta.size;
        let mut file = tokio::fs::File::create(&path).await.map_err(Error::io(&path))?;
        let mut chunks = object.into_stream();
        let mut received_bytes = 0;
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|cause| self.store_error(&cause))?;
            received_bytes += chunk.len() as u64;
            if received_bytes.max(total_bytes) > max_bytes {
                return Err(self.damage_error(pin, &format!("{name} is larger than it can be")));
            }
            file.write_all(&chunk).await.map_err(Error::io(&path))?;
            progress(received_bytes, total_bytes);
        }
        file.flush().await.map_err(Error::io(&path))?;
        Ok(true)
    }

    /// Starts to read an object. Returns `None` if it does not exist.
    async fn open(&self, key: &Key) -> Result<Option<GetResult>> {
        match self.store.get(key).await {
            Ok(object) => Ok(Some(object)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            Err(cause) => Err(self.store_error(&cause)),
        }
    }

    /// Lists the stored engines of one recipe. There may be several, as processors can round differently.
    pub async fn list_engines(&self, id: &str) -> Result<Vec<EnginePin>> {
        let prefix = self.key(&format!("engines/{id}"));
        let listing =
            self.store.list_with_delimiter(Some(&prefix)).await.map_err(|cause| self.store_error(&cause))?;
        let digests = listing.common_prefixes.iter().filter_map(Key::filename);
        Ok(digests.filter_map(|digest| format!("{id}@{digest}").parse().ok()).collect())
    }

    /// Returns the address at which a user finds an engine's files.
    pub fn engine_location(&self, pin: &EnginePin) -> String {
        format!("{}/engines/{}/{}", self.location.trim_end_matches('/'), pin.id, pin.digest)
    }

    pub async fn read_note(&self, name: &str) -> Result<Option<String>> {
        let Some(object) = self.open(&self.key(name)).await? else {
            return Ok(None);
        };
        if object.meta.size > MAX_NOTE_BYTES {
            let message = format!("{}/{name} is larger than the limit of 256 MiB", self.location);
            return Err(Error::stall(message, "remove it"));
        }
        let bytes = object.bytes().await.map_err(|cause| self.store_error(&cause))?;
        Ok(Some(String::from_utf8_lossy(&bytes).into()))
    }

    pub async fn write_note(&self, name: &str, text: String) -> Result<()> {
        self.create_folder()?;
        self.store.put(&self.key(name), text.into()).await.map_err(|cause| self.store_error(&cause))?;
        Ok(())
    }

    pub async fn remove_note(&self, name: &str) -> Result<()> {
        match self.store.delete(&self.key(name)).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(cause) => Err(self.store_error(&cause)),
        }
    }

    pub fn damage_error(&self, pin: &EnginePin, damage: &str) -> Error {
        Error::stall(
            format!("the engine {} in {} is damaged: {damage}", pin.id, self.location),
            "`enginery rebuild` sends it again on the daemon that built it, and fetches it again on this one",
        )
    }

    fn store_error(&self, cause: &(dyn std::error::Error + 'static)) -> Error {
        let cause: String = root_cause(cause).chars().take(MAX_CAUSE_CHARS).collect();
        // S3 repeats the request's keys in the XML body of a refusal, so that part is cut off.
        let cause = cause.split(['<', '\n']).next().unwrap_or_default().trim_end_matches([' ', ':']);
        Error::new(
            ErrorClass::Unreachable,
            format!("the artifact store {} failed: {cause}", self.location),
            "check --store, its permissions, and for S3 the AWS_ variables",
        )
    }
}

fn unusable_location(cause: impl Display) -> Error {
    Error::usage(
        format!("the artifact store cannot be used: {cause}"),
        "name a folder or s3://BUCKET/PREFIX; keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    )
}

fn s3_builder(bucket: &str) -> AmazonS3Builder {
    enginery_base::http::install_crypto_provider();
    let endpoint = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"].into_iter().find_map(env_var);
    let is_plain_http = endpoint.is_some_and(|endpoint| endpoint.starts_with("http://"));
    // A large engine may take any time, so only silence ends a transfer.
    let options = ClientOptions::new()
        .with_timeout_disabled()
        .with_read_timeout(READ_TIMEOUT)
        .with_allow_http(is_plain_http);
    // Few retries are enough: the daemon tries again too, and shows the cause meanwhile.
    let retry = RetryConfig { max_retries: 3, ..RetryConfig::default() };
    AmazonS3Builder::from_env().with_bucket_name(bucket).with_client_options(options).with_retry(retry)
}
