//! A checkpoint or an adapter on the Hub or in a folder: first its small files and headers, later its weights.

use std::collections::BTreeMap;
use std::path::PathBuf;

use enginery_artifact::{Journal, Pin};
use enginery_base::digests::Digests;
use enginery_base::error::{Error, Result};
use enginery_hub::Hub;
use enginery_model::files::{MAX_COMPANION_BYTES, SmallFile, Wanted, is_weights};
use enginery_model::{Files, Header, Parts};
use enginery_plan::{Checkpoint, Folder};
use enginery_spec::Origin;
use futures_util::{StreamExt, TryStreamExt, stream};

const PARALLEL_HEADERS: usize = 8;

async fn download_small(pin: &Pin, name: &str, hub: &Hub, journal: &Journal) -> Result<PathBuf> {
    if pin.files[name].size > MAX_COMPANION_BYTES {
        let message = format!("{name} is larger than the limit of {} MiB", MAX_COMPANION_BYTES >> 20);
        return Err(Error::stall(message, "check that this is the right model"));
    }
    hub.file(pin, name, journal, &|_| ()).await
}

/// `key` is the spec's key for the folder.
pub async fn local(path: PathBuf, wanted: Wanted<'_>, key: &str) -> Result<Checkpoint> {
    let file = if let Wanted::File(file) = wanted { Some(file.to_owned()) } else { None };
    // Only this much of `wanted` can move to another thread. The file's name goes with the folder.
    let without_file = match wanted {
        Wanted::Checkpoint | Wanted::File(_) => Wanted::Checkpoint,
        Wanted::Base => Wanted::Base,
        Wanted::Adapter => Wanted::Adapter,
    };
    let (folder, key) = (Folder { stamp: Origin::stamp(&path, file.as_deref()), path, file }, key.to_owned());
    tokio::task::spawn_blocking(move || in_folder(folder, without_file, &key)).await?
}

fn in_folder(folder: Folder, without_file: Wanted, key: &str) -> Result<Checkpoint> {
    let all = Files::around(&folder.path, folder.file.as_deref()).map_err(|cause| {
        Error::stall(
            format!("`{key}.path`: {cause}"),
            "name the folder that holds the config and the weights",
        )
    })?;
    let wanted = folder.file.as_deref().map_or(without_file, Wanted::File);
    let offered = all.names();
    let located = |file: SmallFile| (file.name, all.0[&file.source].clone());
    let mut files = Files(wanted.small_files(&offered).into_iter().map(located).collect());
    files.0.extend(wanted.named_index(&files, &offered)?.map(located));
    let weights = wanted.weights(&files, &offered)?;
    let headers: Vec<_> =
        weights.iter().map(|name| Header::read(name, &all.0[name])).collect::<Result<_, _>>()?;
    wanted.drop_idle(&mut files, &headers)?;
    wanted.check_companions(&files, &offered)?;
    files.0.extend(weights.iter().map(|name| (name.clone(), all.0[name].clone())));
    Ok(Checkpoint { parts: Parts { files, headers }, pin: None, folder: Some(folder), missing_bytes: 0 })
}

pub async fn on_hub(mut pin: Pin, wanted: Wanted<'_>, hub: &Hub, journal: &Journal) -> Result<Checkpoint> {
    let offered: Vec<&str> = pin.files.keys().map(String::as_str).collect();
    let mut small = wanted.small_files(&offered);
    let mut files = Files::default();
    for file in &small {
        files.0.insert(file.name.clone(), download_small(&pin, &file.source, hub, journal).await?);
    }
    if let Some(index) = wanted.named_index(&files, &offered)? {
        files.0.insert(index.name.clone(), download_small(&pin, &index.source, hub, journal).await?);
        small.push(index);
    }
    let weights = wanted.weights(&files, &offered)?;
    let headers: Vec<_> = weights.iter().map(|name| hub.header(&pin, name, journal)).collect();
    let headers: Vec<_> = stream::iter(headers).buffered(PARALLEL_HEADERS).try_collect().await?;
    wanted.drop_idle(&mut files, &headers)?;
    wanted.check_companions(&files, &offered)?;
    small.retain(|file| files.has(&file.name));
    pin.files.retain(|name, _| small.iter().any(|file| file.source == *name) || weights.contains(name));
    let missing = weights.iter().filter(|name| hub.cache.find(&pin, name).is_none());
    let missing_bytes = missing.map(|name| pin.files[name].size).sum();
    Ok(Checkpoint { parts: Parts { files, headers }, pin: Some(pin), folder: None, missing_bytes })
}

pub async fn digests(checkpoint: &Checkpoint, digests: &Digests) -> Result<BTreeMap<String, String>> {
    if let Some(pin) = &checkpoint.pin {
        return Ok(pin.files.iter().map(|(name, entry)| (name.clone(), entry.digest.clone())).collect());
    }
    let mut all = BTreeMap::new();
    for (name, path) in &checkpoint.parts.files.0 {
        all.insert(name.clone(), digests.sha256(path).await?);
    }
    Ok(all)
}

pub async fn fetch(checkpoint: &mut Checkpoint, hub: &Hub, journal: &Journal) -> Result<()> {
    let Some(pin) = &checkpoint.pin else { return Ok(()) };
    let weights: Vec<_> = pin.files.iter().filter(|(name, _)| is_weights(name)).collect();
    let (mut done, total) = (0, weights.iter().map(|(_, entry)| entry.size).sum());
    for (name, entry) in weights {
        let path = hub.file(pin, name, journal, &move |bytes| journal.progress(done + bytes, total)).await?;
        checkpoint.parts.files.0.insert(name.clone(), path);
        done += entry.size;
    }
    if let Err(error) = hub.cache.mark(pin) {
        journal.log(format!("warning: offline builds will not find this revision: {error}"));
    }
    Ok(())
}
