//! Reads a checkpoint or an adapter on the Hub or in a folder: first its small files and headers, later its weights.

use std::collections::BTreeMap;
use std::path::PathBuf;

use enginery_artifact::{HubPin, Journal};
use enginery_base::digests::DigestCache;
use enginery_base::error::{Error, Result};
use enginery_hub::Hub;
use enginery_model::files::{FolderKind, MAX_COMPANION_BYTES, SmallFile, is_weights};
use enginery_model::{Files, Header, WeightsMetadata};
use enginery_plan::{CheckpointMetadata, StampedFolder};
use enginery_spec::Origin;
use futures_util::{StreamExt, TryStreamExt, stream};

const PARALLEL_HEADERS: usize = 8;

/// `key` is the spec key that names the folder.
pub(crate) async fn locate_in_folder(
    path: PathBuf,
    wanted: FolderKind<'_>,
    key: &str,
) -> Result<CheckpointMetadata> {
    // A borrowed file name cannot move to another thread. So it is copied into the `StampedFolder`, and `read_folder`
    // takes it from there.
    let (wanted_without_file, file) = match wanted {
        FolderKind::File(file) => (FolderKind::Checkpoint, Some(file.to_owned())),
        FolderKind::Checkpoint => (FolderKind::Checkpoint, None),
        FolderKind::Base => (FolderKind::Base, None),
        FolderKind::Adapter => (FolderKind::Adapter, None),
    };
    let folder = StampedFolder { stamp: Origin::stamp(&path, file.as_deref()), path, file };
    let key = key.to_owned();
    tokio::task::spawn_blocking(move || read_folder(folder, wanted_without_file, &key)).await?
}

fn read_folder(
    folder: StampedFolder,
    wanted_without_file: FolderKind,
    key: &str,
) -> Result<CheckpointMetadata> {
    if folder.path.is_file() {
        return Err(Error::stall(
            format!("`{key}.path`: {} is a file, and its name is not that of a GGUF", folder.path.display()),
            "name the folder that holds the config and the weights, or give a GGUF a link whose name ends in .gguf",
        ));
    }
    let available = Files::in_folder_and_beside(&folder.path, folder.file.as_deref()).map_err(|cause| {
        Error::stall(
            format!("`{key}.path`: {cause}"),
            "name the folder that holds the config and the weights",
        )
    })?;
    let wanted = folder.file.as_deref().map_or(wanted_without_file, FolderKind::File);
    let available_names = available.names();
    let name_and_path = |file: SmallFile| (file.name, available.0[&file.source].clone());

    let mut files = Files(wanted.small_files(&available_names).into_iter().map(name_and_path).collect());
    if let Some(index) = wanted.named_index(&files, &available_names)? {
        let (name, path) = name_and_path(index);
        files.0.insert(name, path);
    }
    let weight_names = wanted.choose_weights(&files, &available_names)?;
    let mut headers = Vec::new();
    for name in &weight_names {
        headers.push(Header::read(name, &available.0[name])?);
    }
    wanted.drop_redundant(&mut files, &headers)?;
    wanted.check_companions(&files, &available_names)?;
    for name in &weight_names {
        files.0.insert(name.clone(), available.0[name].clone());
    }
    Ok(CheckpointMetadata {
        parts: WeightsMetadata { files, headers },
        pin: None,
        folder: Some(folder),
        missing_bytes: 0,
    })
}

/// Downloads the small files and the headers. The pin of the result lists only the files that a build uses.
pub async fn locate_on_hub(
    mut pin: HubPin,
    wanted: FolderKind<'_>,
    hub: &Hub,
    journal: &Journal,
) -> Result<CheckpointMetadata> {
    let available_names: Vec<&str> = pin.files.keys().map(String::as_str).collect();
    let mut small_files = wanted.small_files(&available_names);
    let mut files = Files::default();
    for file in &small_files {
        files.0.insert(file.name.clone(), download_small_file(&pin, &file.source, hub, journal).await?);
    }
    if let Some(index) = wanted.named_index(&files, &available_names)? {
        files.0.insert(index.name.clone(), download_small_file(&pin, &index.source, hub, journal).await?);
        small_files.push(index);
    }
    let weight_names = wanted.choose_weights(&files, &available_names)?;
    let requests: Vec<_> = weight_names.iter().map(|name| hub.read_header(&pin, name, journal)).collect();
    let headers: Vec<_> = stream::iter(requests).buffered(PARALLEL_HEADERS).try_collect().await?;
    wanted.drop_redundant(&mut files, &headers)?;
    wanted.check_companions(&files, &available_names)?;

    small_files.retain(|file| files.has(&file.name));
    pin.files
        .retain(|name, _| small_files.iter().any(|file| file.source == *name) || weight_names.contains(name));
    let missing_names = weight_names.iter().filter(|name| hub.cache.find_unverified(&pin, name).is_none());
    let missing_bytes = missing_names.map(|name| pin.files[name].size).sum();
    Ok(CheckpointMetadata {
        parts: WeightsMetadata { files, headers },
        pin: Some(pin),
        folder: None,
        missing_bytes,
    })
}

async fn download_small_file(pin: &HubPin, name: &str, hub: &Hub, journal: &Journal) -> Result<PathBuf> {
    if pin.files[name].size > MAX_COMPANION_BYTES {
        let message = format!("{name} is larger than the limit of {} MiB", MAX_COMPANION_BYTES >> 20);
        return Err(Error::stall(message, "check that this is the right model"));
    }
    hub.fetch_file(pin, name, journal, &|_| ()).await
}

/// Returns the digest of each file, by its name. The Hub gives the digests of its files, and local ones are hashed.
pub(crate) async fn file_digests(
    checkpoint: &CheckpointMetadata,
    digests: &DigestCache,
) -> Result<BTreeMap<String, String>> {
    if let Some(pin) = &checkpoint.pin {
        return Ok(pin.files.iter().map(|(name, entry)| (name.clone(), entry.digest.clone())).collect());
    }
    let mut by_name = BTreeMap::new();
    for (name, path) in &checkpoint.parts.files.0 {
        by_name.insert(name.clone(), digests.sha256(path).await?);
    }
    Ok(by_name)
}

/// Downloads the weights of a checkpoint on the Hub, and adds their paths to its files.
pub(crate) async fn fetch_weights(
    checkpoint: &mut CheckpointMetadata,
    hub: &Hub,
    journal: &Journal,
) -> Result<()> {
    let Some(pin) = &checkpoint.pin else { return Ok(()) };
    let weights: Vec<_> = pin.files.iter().filter(|(name, _)| is_weights(name)).collect();
    let total_bytes = weights.iter().map(|(_, entry)| entry.size).sum();
    let mut done_bytes = 0;
    for (name, entry) in weights {
        let progress = move |bytes| journal.progress(done_bytes + bytes, total_bytes);
        let path = hub.fetch_file(pin, name, journal, &progress).await?;
        checkpoint.parts.files.0.insert(name.clone(), path);
        done_bytes += entry.size;
    }
    if let Err(error) = hub.cache.write_ref(pin) {
        journal.log(format!("warning: offline builds will not find this revision: {error}"));
    }
    Ok(())
}
