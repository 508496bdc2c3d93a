//! The artifact store that daemons share: a folder or an S3 bucket, with `engines/ID/DIGEST/FILE`.
//! Nothing that comes back from it is trusted before its digest is checked.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use enginery_base::engine_files::{MANIFEST, REPORT};
use enginery_base::error::{Class, Error, Result, root_cause};
use enginery_base::secrets::variable;
use enginery_base::state::private;
use enginery_spec::EnginePin;
use futures_util::StreamExt;
use object_store::aws::AmazonS3Builder;
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::path::Path as Key;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::engine;
use crate::report::Report;

/// S3 takes 10,000 parts, so this allows files of 640 GiB.
const PART_BYTES: usize = 64 << 20;
/// An order holds a spec's texts.
pub const MAX_NOTE_BYTES: u64 = 256 << 20;
const IDLE: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct Artifacts {
    store: Arc<dyn ObjectStore>,
    prefix: Key,
    pub name: String,
    /// Unless it is a bucket.
    pub folder: Option<PathBuf>,
}

impl Artifacts {
    /// `s3://bucket/prefix`, `file:///folder`, or a folder. Nothing is read or made yet.
    pub fn new(location: &str) -> Result<Self> {
        let unusable = |cause: &dyn std::fmt::Display| {
            let hint =
                "name a folder or s3://BUCKET/PREFIX; keys go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY";
            Error::usage(format!("the artifact store cannot be used: {cause}"), hint)
        };
        let (store, prefix): (Arc<dyn ObjectStore>, _) = match location.split_once("://") {
            Some(("s3", rest)) if !rest.contains('@') => {
                let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
                (Arc::new(s3(bucket).build().map_err(|cause| unusable(&cause))?), prefix.to_owned())
            }
            Some(("file", _)) | None => {
                let folder = Path::new(location.strip_prefix("file://").unwrap_or(location));
                let folder = folder
                    .canonicalize()
                    .or_else(|_| std::path::absolute(folder))
                    .map_err(Error::io(folder))?;
                (Arc::new(LocalFileSystem::new()), folder.to_string_lossy().into_owned())
            }
            Some(_) => return Err(unusable(&"this kind of address is not supported")),
        };
        Ok(Self {
            store,
            folder: (!location.starts_with("s3://")).then(|| prefix.clone().into()),
            prefix: Key::parse(prefix).map_err(|cause| unusable(&cause))?,
            name: location.into(),
        })
    }

    /// A folder that the operator has made keeps its mode, as daemons of several users may share it.
    fn create_folder(&self) -> Result<()> {
        match &self.folder {
            Some(folder) => private::create_folder(folder).map_err(|cause| self.failure(&cause)),
            None => Ok(()),
        }
    }

    fn key(&self, pin: &EnginePin, name: &str) -> Key {
        self.path(&format!("engines/{}/{}/{name}", pin.id, pin.digest))
    }

    fn path(&self, name: &str) -> Key {
        self.prefix.parts().chain(name.split('/').map(Into::into)).collect()
    }

    /// The manifest goes last, so that a reader finds the whole engine or none. `mend` sends all again.
    pub async fn put(&self, folder: &Path, report: &Report, mend: bool) -> Result<()> {
        self.create_folder()?;
        let (pin, _) = engine::pin(folder)?;
        let is_there = match self.store.head(&self.key(&pin, MANIFEST)).await {
            Ok(_) => true,
            Err(object_store::Error::NotFound { .. }) => false,
            Err(cause) => return Err(self.failure(&cause)),
        };
        // The report of the gate that had the checkpoint is the better one, and a pass outlasts tighter limits.
        if !is_there || (report.verdict.passed && !report.is_adopted()) {
            for name in [&report.stored_name(), REPORT] {
                let report = serde_json::json!(report).to_string();
                self.store
                    .put(&self.key(&pin, name), report.into())
                    .await
                    .map_err(|cause| self.failure(&cause))?;
            }
        }
        if is_there && !mend { Ok(()) } else { self.put_files(folder, &report.engine_sha256).await }
    }

    /// If the weights are those that were `gated`.
    pub async fn put_files(&self, folder: &Path, gated: &str) -> Result<()> {
        let ((pin, manifest), checked, gated) = (engine::pin(folder)?, folder.to_owned(), gated.to_owned());
        tokio::task::spawn_blocking(move || engine::verify(&checked, Some(&gated))).await??;
        for name in manifest.files.keys().map(String::as_str).chain([MANIFEST]) {
            self.upload(&folder.join(name), self.key(&pin, name)).await?;
        }
        Ok(())
    }

    async fn upload(&self, path: &Path, key: Key) -> Result<()> {
        let mut file = tokio::fs::File::open(path).await.map_err(Error::io(path))?;
        let mut writer =
            BufWriter::with_capacity(self.store.clone(), key, PART_BYTES).with_max_concurrency(2);
        let mut buffer = vec![0; 1 << 20];
        let failure = loop {
            match file.read(&mut buffer).await {
                Ok(0) => return writer.shutdown().await.map_err(|cause| self.failure(&cause)),
                Ok(count) => match writer.put(buffer[..count].to_vec().into()).await {
                    Ok(()) => {}
                    Err(cause) => break self.failure(&cause),
                },
                Err(cause) => break Error::io(path)(cause),
            }
        };
        // Or the bucket keeps the parts.
        let _ = writer.abort().await;
        Err(failure)
    }

    /// Copies a file into `folder`. False if the store has none of that name.
    pub async fn get(
        &self,
        pin: &EnginePin,
        name: &str,
        folder: &Path,
        limit: u64,
        progress: &(dyn Fn(u64, u64) + Sync),
    ) -> Result<bool> {
        let found = match self.store.get(&self.key(pin, name)).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(false),
            found => found.map_err(|cause| self.failure(&cause))?,
        };
        let (path, total) = (folder.join(name), found.meta.size);
        let mut file = tokio::fs::File::create(&path).await.map_err(Error::io(&path))?;
        let (mut chunks, mut done) = (found.into_stream(), 0);
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|cause| self.failure(&cause))?;
            done += chunk.len() as u64;
            if done.max(total) > limit {
                return Err(self.damaged(pin, &format!("{name} is larger than it can be")));
            }
            file.write_all(&chunk).await.map_err(Error::io(&path))?;
            progress(done, total);
        }
        file.flush().await.map_err(Error::io(&path)).map(|()| true)
    }

    /// The engines of this recipe.
    pub async fn pins_of(&self, id: &str) -> Result<Vec<EnginePin>> {
        let listed = self.store.list_with_delimiter(Some(&self.path(&format!("engines/{id}")))).await;
        let folders = listed.map_err(|cause| self.failure(&cause))?.common_prefixes;
        Ok(folders.iter().filter_map(|folder| format!("{id}@{}", folder.filename()?).parse().ok()).collect())
    }

    pub fn folder_of(&self, pin: &EnginePin) -> String {
        format!("{}/engines/{}/{}", self.name.trim_end_matches('/'), pin.id, pin.digest)
    }

    /// A note is a text beside the engines.
    pub async fn read(&self, note: &str) -> Result<Option<String>> {
        let found = match self.store.get(&self.path(note)).await {
            Err(object_store::Error::NotFound { .. }) => return Ok(None),
            found => found.map_err(|cause| self.failure(&cause))?,
        };
        if found.meta.size > MAX_NOTE_BYTES {
            return Err(Error::stall(
                format!("{}/{note} is larger than the limit of 256 MiB", self.name),
                "remove it",
            ));
        }
        Ok(Some(String::from_utf8_lossy(&found.bytes().await.map_err(|cause| self.failure(&cause))?).into()))
    }

    pub async fn write(&self, note: &str, text: String) -> Result<()> {
        self.create_folder()?;
        self.store.put(&self.path(note), text.into()).await.map(drop).map_err(|cause| self.failure(&cause))
    }

    pub async fn remove(&self, note: &str) -> Result<()> {
        match self.store.delete(&self.path(note)).await {
            Ok(()) | Err(object_store::Error::NotFound { .. }) => Ok(()),
            Err(cause) => Err(self.failure(&cause)),
        }
    }

    pub fn damaged(&self, pin: &EnginePin, what: &str) -> Error {
        Error::stall(
            format!("the engine {} in {} is damaged: {what}", pin.id, self.name),
            "`enginery rebuild` sends it again on the daemon that built it, and fetches it again on this one",
        )
    }

    fn failure(&self, cause: &(dyn std::error::Error + 'static)) -> Error {
        let cause: String = root_cause(cause).chars().take(300).collect();
        // S3 repeats the request's keys in the body of a refusal.
        let cause = cause.split(['<', '\n']).next().unwrap_or_default().trim_end_matches([' ', ':']);
        Error::new(
            Class::Unreachable,
            format!("the artifact store {} failed: {cause}", self.name),
            "check --store, its permissions, and for S3 the AWS_ variables",
        )
    }
}

fn s3(bucket: &str) -> AmazonS3Builder {
    enginery_base::http::install_cryptography();
    let endpoint = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"].into_iter().find_map(variable);
    // An engine takes as long as it takes; only silence ends a transfer.
    let options = ClientOptions::new()
        .with_timeout_disabled()
        .with_read_timeout(IDLE)
        .with_allow_http(endpoint.is_some_and(|endpoint| endpoint.starts_with("http://")));
    // The daemon tries again too, and says why.
    let retry = RetryConfig { max_retries: 3, ..RetryConfig::default() };
    AmazonS3Builder::from_env().with_bucket_name(bucket).with_client_options(options).with_retry(retry)
}
