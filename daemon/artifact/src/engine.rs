//! An engine's folder. It is complete in itself, and never changes once it is installed under its name.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use enginery_base::engine_files::{MANIFEST, list_file_names};
use enginery_base::error::{Error, ErrorClass, Result};
use enginery_base::state::{StateFolder, sync_to_disk};
use enginery_model::files::{
    CHAT_TEMPLATE, COMPANIONS, FOLDED_TEMPLATES, GGUF, MAX_COMPANION_BYTES, TOKENIZER_CONFIG,
    TOKENIZER_MODELS, is_used, is_weights, read_limited,
};
use enginery_model::text::StoredTemplates;
use enginery_model::{Files, digest};
use enginery_spec::EnginePin;

use crate::attached::Attachment;
use crate::contents::EngineContents;
use crate::export::ExportRecipe;
use crate::export::commands::{BUILD_SCRIPT, LAUNCH_SCRIPT};
pub use crate::manifest::{MAX_MANIFEST_BYTES, Manifest, embedded_file_names};
use crate::recipe::{EngineKind, Recipe};

/// Tells an engine's folder from a checkpoint's, which may have a manifest of another tool.
pub fn is_engine(files: &Files) -> bool {
    let Some(manifest_path) = files.0.get(MANIFEST) else {
        return false;
    };
    let has_other_weights = files.0.keys().any(|name| is_weights(name) && name != GGUF);
    !has_other_weights || Manifest::read(&manifest_path.with_file_name("")).is_ok()
}

/// An engine's manifest, with the pin that names exactly its bytes.
pub struct PinnedManifest {
    pub pin: EnginePin,
    pub manifest: Manifest,
}

impl PinnedManifest {
    pub fn read(folder: &Path) -> Result<Self> {
        let manifest = Manifest::read(folder)?;
        let pin = EnginePin { id: manifest.engine.clone(), digest: digest::of_file(&folder.join(MANIFEST))? };
        Ok(Self { pin, manifest })
    }
}

/// Returns the pin of the engine in `folder`.
pub fn read_pin(folder: &Path) -> Result<EnginePin> {
    Ok(PinnedManifest::read(folder)?.pin)
}

/// Chooses an engine's folder name in the state folder. That is its id, unless an engine of other bytes has the id.
pub fn choose_folder_name(wanted: &EnginePin, state: &StateFolder) -> String {
    let is_id_taken = read_pin(&state.engine(&wanted.id)).is_ok_and(|installed| installed != *wanted);
    let long_name = format!("{}-{:.8}", wanted.id, wanted.digest);
    if is_id_taken || state.engine(&long_name).exists() { long_name } else { wanted.id.clone() }
}

/// Checks that the files are those of the manifest and, given `gated_sha256`, that the weights are the gated ones.
/// It reads every file, so it blocks.
pub fn verify(folder: &Path, gated_sha256: Option<&str>) -> Result<Manifest> {
    let manifest = Manifest::read(folder)?;
    for name in &names_to_verify(&manifest, folder) {
        let path = folder.join(name);
        let actual_digest = if path.is_file() { Some(digest::of_file(&path)?) } else { None };
        if actual_digest.as_ref() != manifest.files.get(name) {
            return Err(damage_error(folder, &format!("{name} is not as {MANIFEST} describes it")));
        }
    }
    if gated_sha256.is_some_and(|gated| gated != manifest.weights_sha256()) {
        let name = match manifest.recipe.kind() {
            EngineKind::Embedded => GGUF,
            EngineKind::Export(_) => MANIFEST,
        };
        return Err(damage_error(folder, &format!("{name} is not the file that was gated")));
    }
    Ok(manifest)
}

impl Attachment {
    /// Verifies the attachment's folder within `engines`, and returns the path of its weights. It blocks.
    pub fn verified_path(&self, engines: &Path) -> Result<PathBuf> {
        let folder = engines.join(&self.id);
        verify(&folder, Some(&self.sha256))?;
        Ok(folder.join(GGUF))
    }
}

/// Lists the manifest's files, and all others that a runtime would read. An added template would change replies as much
/// as an altered one.
fn names_to_verify(manifest: &Manifest, folder: &Path) -> BTreeSet<String> {
    match manifest.recipe.kind() {
        EngineKind::Embedded => {
            let names = embedded_file_names().filter(|name| *name != MANIFEST);
            names.chain(FOLDED_TEMPLATES).map(String::from).collect()
        }
        EngineKind::Export(export) => {
            let mut names: BTreeSet<String> = manifest.files.keys().cloned().collect();
            names.extend(
                list_file_names(folder)
                    .into_iter()
                    .filter(|name| is_used(name) || is_tool_output(export, name)),
            );
            names
        }
    }
}

/// If no tool had a part in the engine, the user may run one in its folder. What that writes is no damage.
fn is_tool_output(export: &ExportRecipe, name: &str) -> bool {
    export.tool.is_some()
        && export.tool_output().is_some_and(|output| Path::new(name).starts_with(output.folder))
}

fn damage_error(folder: &Path, damage: &str) -> Error {
    Error::stall(
        format!("the engine in {} is damaged: {damage}", folder.display()),
        "build it again: `enginery rebuild` for a job, `enginery build` for a folder",
    )
}

/// Renames a damaged engine's manifest, so that its job builds it again. Returns whether it did. It blocks.
pub fn invalidate_if_damaged(folder: &Path) -> bool {
    let manifest_path = folder.join(MANIFEST);
    // A file that only cannot be read at the moment is not damaged.
    let is_damaged = fs::read(&manifest_path).is_ok()
        && verify(folder, None).is_err_and(|error| error.class == ErrorClass::Stall);
    is_damaged && fs::rename(&manifest_path, folder.join("manifest.damaged")).is_ok()
}

/// Adds the tokenizer, the other small files and the manifest to a folder that holds the GGUF. It blocks.
pub fn write_metadata(
    folder: &Path,
    recipe: &Recipe,
    contents: &EngineContents,
    gguf_sha256: String,
    source: &Files,
    template: Option<&str>,
) -> Result<Manifest> {
    let mut digests = BTreeMap::from([(GGUF.to_owned(), gguf_sha256)]);
    let templates = StoredTemplates::new(source, template)?;
    for name in COMPANIONS {
        if let Some(bytes) = companion_bytes(name, source, &templates)? {
            let path = folder.join(name);
            fs::write(&path, &bytes).map_err(Error::io(&path))?;
            digests.insert(name.into(), digest::of_bytes(&bytes));
        }
    }
    Manifest::write(folder, recipe, digests, contents.clone())
}

/// Returns what one of the engine's small files holds, or `None` if the engine has no such file.
fn companion_bytes(name: &str, source: &Files, templates: &StoredTemplates) -> Result<Option<Vec<u8>>> {
    if name == CHAT_TEMPLATE {
        return Ok(templates.file().map(String::into_bytes));
    }
    if name == TOKENIZER_CONFIG
        && let StoredTemplates::Listed(list) = templates
    {
        let mut config = source.object(name)?;
        config.insert("chat_template".into(), list.clone());
        return Ok(Some(format!("{:#}\n", serde_json::Value::Object(config)).into_bytes()));
    }
    // These are binary, so they must not be decoded as text.
    if TOKENIZER_MODELS.contains(&name)
        && let Some(path) = source.0.get(name)
    {
        return Ok(Some(read_limited(path, name, MAX_COMPANION_BYTES)?));
    }
    Ok(source.text(name)?.map(String::into_bytes))
}

/// Moves a staged engine into the state folder, so that a crash leaves the whole engine or none. It blocks.
///
/// Returns the manifest of the engine that then has the name, which is another build's if that was quicker.
pub fn install(staged: &Path, manifest: Manifest, name: &str, state: &StateFolder) -> Result<Manifest> {
    set_modes_and_sync(staged)?;
    let engines = state.engines();
    fs::create_dir_all(&engines).map_err(Error::io(&engines))?;
    let target = state.engine(name);
    if fs::rename(staged, &target).is_err() {
        if let Ok(installed) = verify(&target, None) {
            return Ok(installed);
        }
        // A damaged engine is in the way. It is moved and not overwritten, as a replica may still have its files open.
        let trash = state.create_staging()?;
        fs::rename(&target, trash.folder.path().join("damaged")).map_err(Error::io(&target))?;
        fs::rename(staged, &target).map_err(Error::io(&target))?;
    }
    sync_to_disk(&engines)?;
    Ok(manifest)
}

fn set_modes_and_sync(folder: &Path) -> Result<()> {
    let scripts = [folder.join(BUILD_SCRIPT), folder.join(LAUNCH_SCRIPT)];
    for entry in walkdir::WalkDir::new(folder).contents_first(true).into_iter().flatten() {
        let path = entry.path();
        if path == folder || scripts.iter().any(|script| script == path) {
            fs::set_permissions(path, fs::Permissions::from_mode(0o755)).map_err(Error::io(path))?;
        }
        sync_to_disk(path)?;
    }
    Ok(())
}
