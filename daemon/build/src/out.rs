//! The folder that `enginery build --out` writes: a report and, only if it passed, the engine.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use enginery_artifact::engine::{Manifest, file_names};
use enginery_artifact::export::Export;
use enginery_artifact::{ATTACHED, Report};
use enginery_base::engine_files::{MANIFEST, REPORT};
use enginery_base::error::{Error, Result};
use enginery_base::state::{private, write_whole};
use enginery_spec::{Job, Origin};

/// Refuses a folder in which files of the user's would be replaced.
pub fn check(out: &Path) -> Result<()> {
    if out.exists() && !out.is_dir() {
        return Err(Error::usage(format!("{} is not a folder", out.display()), "name a folder with --out"));
    }
    let report = fs::read(out.join(REPORT))
        .ok()
        .and_then(|bytes| serde_json::from_slice::<serde_json::Value>(&bytes).ok());
    let own_report =
        report.is_some_and(|report| report["passed"].is_boolean() && report["checks"].is_array());
    let old = Manifest::read(out).ok();
    let is_ours =
        |name: &str| old.as_ref().is_some_and(|old| name == MANIFEST || old.files.contains_key(name));
    require_free(out, file_names().filter(|name| !is_ours(name)).chain((!own_report).then_some(REPORT)))
}

fn require_free<'a>(out: &Path, names: impl Iterator<Item = &'a str>) -> Result<()> {
    match names.map(|name| out.join(name)).find(|path| path.exists()) {
        None => Ok(()),
        Some(path) => Err(Error::usage(
            format!("{} was not written by `enginery build`, and would be replaced", path.display()),
            "give --out a folder of its own",
        )),
    }
}

/// Takes out an earlier build, so that it cannot be taken for the result of this one.
fn clear(out: &Path) -> Result<()> {
    check(out)?;
    for attached in Report::read(out)
        .into_iter()
        .flatten()
        .flat_map(|old| old.attached.all().cloned().collect::<Vec<_>>())
    {
        let folder = out.join(ATTACHED).join(attached.id);
        clear(&folder)?;
        // Each stays if the user has put something into it.
        let _ = fs::remove_dir(&folder).and_then(|()| fs::remove_dir(out.join(ATTACHED)));
    }
    let old = Manifest::read(out).ok();
    let listed = old.iter().flat_map(|old| old.files.keys()).map(String::as_str);
    for name in [REPORT].into_iter().chain(listed).chain(file_names().map(|name| -> &str { name })) {
        match fs::remove_file(out.join(name)) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                return Err(Error::io(&out.join(name))(cause));
            }
            _ => {}
        }
        let folders = Path::new(name).ancestors().skip(1).filter(|folder| *folder != Path::new(""));
        folders.for_each(|folder| _ = fs::remove_dir(out.join(folder)));
    }
    Ok(())
}

/// An export has names that [`check`] could not know.
fn require_room(out: &Path, new: &Manifest) -> Result<()> {
    let old = Manifest::read(out).map(|old| old.files).unwrap_or_default();
    require_free(out, new.files.keys().filter(|name| !old.contains_key(*name)).map(String::as_str))?;
    // What the user's own run of a tool made of another engine would be launched in place of this one.
    let output = new.recipe.export.as_ref().and_then(Export::output).map(|(name, _)| out.join(name));
    let is_users =
        |output: &PathBuf| output.exists() && !old.keys().any(|name| out.join(name).starts_with(output));
    match output.filter(|output| old != new.files && is_users(output)) {
        Some(output) => {
            let message = format!("{} was compiled from another engine", output.display());
            Err(Error::usage(message, "remove it, or give --out a folder of its own"))
        }
        None => Ok(()),
    }
}

/// The manifest comes first, to mark the files as ours; the report comes last, to mark them as complete.
pub fn write(out: &Path, engines: &Path, job: &Job, report: &Report) -> Result<()> {
    if report.verdict.passed {
        require_room(out, &Manifest::read(&engines.join(&report.engine))?)?;
    }
    clear(out)?;
    fs::create_dir_all(out).map_err(Error::io(out))?;
    if report.verdict.passed {
        let is_private = job.origins().any(is_private);
        copy(&engines.join(&report.engine), out, is_private)?;
        for attached in report.attached.all() {
            copy(&engines.join(&attached.id), &out.join(ATTACHED).join(&attached.id), is_private)?;
        }
    }
    write_whole(&out.join(REPORT), format!("{:#}\n", serde_json::json!(report)).as_bytes())
}

/// Whether it is a local folder whose weights other users cannot read. They must not get them from `--out` either.
fn is_private(origin: &Origin) -> bool {
    let Origin::Folder { path, file, .. } = origin else { return false };
    let files = Origin::used_files(path, file.as_deref());
    private::is_closed(path) || files.0.values().any(|file| private::is_closed(file))
}

fn copy(engine: &Path, out: &Path, is_private: bool) -> Result<()> {
    let manifest = Manifest::read(engine)?;
    let names = [MANIFEST].into_iter().chain(manifest.files.keys().map(String::as_str));
    for name in names {
        fs::create_dir_all(out.join(name).with_file_name("")).map_err(Error::io(out))?;
        let mut aside = tempfile::NamedTempFile::new_in(out).map_err(Error::io(out))?;
        let mut copy_file = || {
            let mut original = fs::File::open(engine.join(name))?;
            io::copy(&mut original, aside.as_file_mut())?;
            // Until now only its owner could read the copy.
            let mask = if is_private { 0o700 } else { 0o777 };
            let mode = original.metadata()?.permissions().mode() & mask;
            aside.as_file().set_permissions(fs::Permissions::from_mode(mode))
        };
        copy_file().map_err(Error::io(&out.join(name)))?;
        aside.persist(out.join(name)).map_err(|failure| Error::io(out)(failure.error))?;
    }
    Ok(())
}
