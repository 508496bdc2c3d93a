//! The folder that `enginery build --out` writes: a report and, only if it passed, the engine.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, io};

use enginery_artifact::engine::{Manifest, embedded_file_names};
use enginery_artifact::export::ExportRecipe;
use enginery_artifact::{ATTACHMENTS_FOLDER, Report};
use enginery_base::engine_files::{MANIFEST, REPORT};
use enginery_base::error::{Error, Result};
use enginery_base::state::{private, write_atomically};
use enginery_spec::{Job, Origin};
use serde_json::Value;

/// The permission bits that a copied file may keep.
const OWNER_ONLY: u32 = 0o700;
const EVERYONE: u32 = 0o777;

/// Refuses a folder in which files of the user's would be replaced.
pub fn check(out: &Path) -> Result<()> {
    if out.exists() && !out.is_dir() {
        return Err(Error::usage(format!("{} is not a folder", out.display()), "name a folder with --out"));
    }
    let old_manifest = Manifest::read(out).ok();
    for name in embedded_file_names() {
        let is_ours =
            old_manifest.as_ref().is_some_and(|old| name == MANIFEST || old.files.contains_key(name));
        if !is_ours {
            require_absent(&out.join(name))?;
        }
    }
    if !looks_like_report(&out.join(REPORT)) {
        require_absent(&out.join(REPORT))?;
    }
    Ok(())
}

/// Replaces the folder's earlier build. The manifest is written first, to mark the files as Enginery's. The report is
/// written last, to mark them as complete.
pub fn write(out: &Path, engines: &Path, job: &Job, report: &Report) -> Result<()> {
    let engine = engines.join(&report.engine);
    if report.verdict.passed {
        check_export_files(out, &Manifest::read(&engine)?)?;
    }
    remove_earlier_build(out)?;
    fs::create_dir_all(out).map_err(Error::io(out))?;
    if report.verdict.passed {
        let mode_mask = if job.origins().any(is_private_folder) { OWNER_ONLY } else { EVERYONE };
        copy_engine(&engine, out, mode_mask)?;
        for attached in report.attached.all() {
            copy_engine(
                &engines.join(&attached.id),
                &out.join(ATTACHMENTS_FOLDER).join(&attached.id),
                mode_mask,
            )?;
        }
    }
    write_atomically(&out.join(REPORT), format!("{:#}\n", serde_json::json!(report)).as_bytes())
}

/// Whether the file is a report of Enginery's. Only two keys are checked, so that the report of another version is
/// recognized too.
fn looks_like_report(path: &Path) -> bool {
    let Ok(bytes) = fs::read(path) else { return false };
    let Ok(report) = serde_json::from_slice::<Value>(&bytes) else { return false };
    report["passed"].is_boolean() && report["checks"].is_array()
}

fn require_absent(path: &Path) -> Result<()> {
    if path.exists() {
        let message =
            format!("{} was not written by `enginery build`, and would be replaced", path.display());
        return Err(Error::usage(message, "give --out a folder of its own"));
    }
    Ok(())
}

/// Refuses to replace the user's files with an export's. [`check`] cannot do so, because the names of an export's files
/// are known only after the build.
fn check_export_files(out: &Path, manifest: &Manifest) -> Result<()> {
    let old_files = Manifest::read(out).map(|old| old.files).unwrap_or_default();
    for name in manifest.files.keys() {
        if !old_files.contains_key(name) {
            require_absent(&out.join(name))?;
        }
    }
    // The user may have run the vendor's tool on an earlier engine in this folder. That output would be launched in
    // place of this engine.
    let Some(tool_output) = manifest.recipe.export.as_ref().and_then(ExportRecipe::tool_output) else {
        return Ok(());
    };
    let output = out.join(tool_output.folder);
    let is_ours = old_files.keys().any(|name| out.join(name).starts_with(&output));
    if output.exists() && !is_ours && old_files != manifest.files {
        let message = format!("{} was compiled from another engine", output.display());
        return Err(Error::usage(message, "remove it, or give --out a folder of its own"));
    }
    Ok(())
}

/// Removes an earlier build, so that it cannot be taken for the result of this one. A folder stays if the user has put
/// something into it.
fn remove_earlier_build(out: &Path) -> Result<()> {
    check(out)?;
    if let Ok(Some(old_report)) = Report::read(out) {
        for attached in old_report.attached.all() {
            let folder = out.join(ATTACHMENTS_FOLDER).join(&attached.id);
            remove_earlier_build(&folder)?;
            // This fails for a folder that is not empty, which then stays.
            let _ = fs::remove_dir(&folder).and_then(|()| fs::remove_dir(out.join(ATTACHMENTS_FOLDER)));
        }
    }
    let old_files = Manifest::read(out).map(|old| old.files).unwrap_or_default();
    remove_file_and_empty_parents(out, REPORT)?;
    for name in old_files.keys() {
        remove_file_and_empty_parents(out, name)?;
    }
    for name in embedded_file_names() {
        remove_file_and_empty_parents(out, name)?;
    }
    Ok(())
}

fn remove_file_and_empty_parents(out: &Path, name: &str) -> Result<()> {
    let path = out.join(name);
    if let Err(cause) = fs::remove_file(&path)
        && cause.kind() != io::ErrorKind::NotFound
    {
        return Err(Error::io(&path)(cause));
    }
    for parent in Path::new(name).ancestors().skip(1) {
        if parent != Path::new("") {
            // This fails for a folder that is not empty, which then stays.
            let _ = fs::remove_dir(out.join(parent));
        }
    }
    Ok(())
}

/// Whether the origin is a local folder whose weights other users cannot read. Those users must not get the weights
/// from `--out` either.
fn is_private_folder(origin: &Origin) -> bool {
    let Origin::Folder { path, file, .. } = origin else { return false };
    let files = Origin::used_files(path, file.as_deref());
    private::is_private(path) || files.0.values().any(|file| private::is_private(file))
}

fn copy_engine(engine: &Path, out: &Path, mode_mask: u32) -> Result<()> {
    let manifest = Manifest::read(engine)?;
    for name in [MANIFEST].into_iter().chain(manifest.files.keys().map(String::as_str)) {
        let target = out.join(name);
        fs::create_dir_all(target.with_file_name("")).map_err(Error::io(out))?;
        let mut temporary = tempfile::NamedTempFile::new_in(out).map_err(Error::io(out))?;
        copy_file(&engine.join(name), temporary.as_file_mut(), mode_mask).map_err(Error::io(&target))?;
        temporary.persist(&target).map_err(|failure| Error::io(out)(failure.error))?;
    }
    Ok(())
}

/// The copy is a temporary file, which only its owner can read until it gets the original's permissions.
fn copy_file(original: &Path, copy: &mut fs::File, mode_mask: u32) -> io::Result<()> {
    let mut original = fs::File::open(original)?;
    io::copy(&mut original, copy)?;
    let mode = original.metadata()?.permissions().mode() & mode_mask;
    copy.set_permissions(fs::Permissions::from_mode(mode))
}
