//! Finds the checkpoints that a spec names, and reads their small files and headers.

use std::collections::BTreeMap;

use enginery_artifact::{Journal, Pin};
use enginery_base::error::{Error, Result};
use enginery_compiler::calibrate::Sample;
use enginery_hub::Hub;
use enginery_model::Problem;
use enginery_model::files::Wanted;
use enginery_plan::{Checkpoint, Sources, within};
use enginery_spec::quantization::samples;
use enginery_spec::{Job, Origin};

use crate::checkpoint;

const MAX_DATASET_BYTES: u64 = 1 << 30;

/// A folder that holds both a model and an adapter is read only if the spec says what to do with the adapter.
fn wanted_model<'a>(job: &Job, origin: &'a Origin) -> Wanted<'a> {
    let is_adapter_too = job.changes.adapters().chain(job.adapters.values()).any(|adapter| adapter == origin);
    match origin.file() {
        None if is_adapter_too => Wanted::Base,
        file => Wanted::model(file),
    }
}

async fn locate(
    origin: &Origin,
    wanted: Wanted<'_>,
    key: &str,
    pins: &BTreeMap<String, Pin>,
    hub: &Hub,
    journal: &Journal,
) -> Result<Checkpoint> {
    match origin {
        Origin::Hub { .. } => {
            checkpoint::on_hub(pin(origin, pins, hub, journal).await?, wanted, hub, journal).await
        }
        Origin::Folder { path, .. } => checkpoint::local(path.clone(), wanted, key).await,
        Origin::Engine(_) => unreachable!("an engine is no source"),
    }
}

pub async fn pin(origin: &Origin, pins: &BTreeMap<String, Pin>, hub: &Hub, journal: &Journal) -> Result<Pin> {
    let Origin::Hub { repo, revision, file } = origin else { unreachable!("only the Hub has revisions") };
    match pins.get(&origin.to_string()) {
        Some(pin) => Ok(hub.complete(pin, journal).await),
        None => Ok(Pin { file: file.clone(), ..hub.resolve(repo, revision, journal).await? }),
    }
}

async fn dataset(
    origin: &Origin,
    pins: &BTreeMap<String, Pin>,
    hub: &Hub,
    journal: &Journal,
) -> Result<(Pin, Vec<Sample>)> {
    let (mut pin, name) =
        (pin(origin, pins, hub, journal).await?, origin.file().unwrap_or_default().to_owned());
    let Some(size) = pin.files.get(&name).map(|entry| entry.size) else {
        let others = pin.files.keys().take(10).map(String::as_str).collect::<Vec<_>>().join(", ");
        return Err(Error::stall(
            format!("the dataset has no file `{name}`"),
            format!("those that can be read are: {others}"),
        ));
    };
    if size > MAX_DATASET_BYTES {
        return Err(Error::stall(format!("{name} is larger than the limit of 1 GiB"), "name a smaller file"));
    }
    pin.files.retain(|other, _| *other == name);
    let path = hub.file(&pin, &name, journal, &move |bytes| journal.progress(bytes, size)).await?;
    // Only offline builds need it.
    let _ = hub.cache.mark(&pin);
    let read = move || {
        samples::read(&path, &name)
            .map_err(|Problem { message, hint }| Problem::new(format!("{name}: {message}"), hint))
    };
    Ok((pin, tokio::task::spawn_blocking(read).await??))
}

/// `pins` are those of earlier builds, by origin.
pub async fn locate_all(
    job: &Job,
    pins: &BTreeMap<String, Pin>,
    hub: &Hub,
    journal: &Journal,
) -> Result<Sources> {
    let model = locate(&job.origin, wanted_model(job, &job.origin), "model", pins, hub, journal).await?;
    let (mut adapters, mut reference) = (Vec::new(), None);
    let keys: Vec<String> = job.spec.model.adapters().map(|(key, _)| key).collect();
    let origins: Vec<&Origin> = job.changes.adapters().collect();
    for (key, origin) in keys.iter().zip(origins) {
        adapters.push(locate(origin, Wanted::Adapter, key, pins, hub, journal).await.map_err(within(key))?);
    }
    if let Some(origin) = &job.reference {
        let key = "validate.reference";
        reference = Some(
            locate(origin, wanted_model(job, origin), key, pins, hub, journal).await.map_err(within(key))?,
        );
    }
    let mut unmerged = BTreeMap::new();
    for (name, origin) in &job.adapters {
        let key = &format!("serve.adapters.{name}");
        let adapter = locate(origin, Wanted::Adapter, key, pins, hub, journal).await.map_err(within(key))?;
        unmerged.insert(name.clone(), adapter);
    }
    let dataset = match job.dataset() {
        Some(origin) => {
            Some(dataset(&origin, pins, hub, journal).await.map_err(within("quantization.calibration"))?)
        }
        None => None,
    };
    Ok(Sources { model, changes: job.changes.with(adapters), reference, adapters: unmerged, dataset })
}
