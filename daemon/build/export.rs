//! The folder that `enginery build --out` writes: a report and, only if it passed, the engine.

use std::path::Path;
use std::{fs, io};

use super::Report;
use super::attached::ATTACHED;
use super::engine::{MANIFEST, Manifest, REPORT, file_names};
use crate::error::{Error, Result};
use crate::state::write_whole;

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
    let own_engine = Manifest::read(out).is_ok();
    let names = file_names().filter(|_| !own_engine).chain((!own_report).then_some(REPORT));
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
    [REPORT].into_iter().chain(file_names()).map(|name| out.join(name)).try_for_each(|path| {
        match fs::remove_file(&path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(Error::io(&path)(cause)),
            _ => Ok(()),
        }
    })
}

/// The manifest comes first, to mark the files as ours; the report comes last, to mark them as complete.
pub fn write(out: &Path, engines: &Path, report: &Report) -> Result<()> {
    clear(out)?;
    fs::create_dir_all(out).map_err(Error::io(out))?;
    if report.verdict.passed {
        copy(&engines.join(&report.engine), out)?;
        report
            .attached
            .all()
            .try_for_each(|own| copy(&engines.join(&own.id), &out.join(ATTACHED).join(&own.id)))?;
    }
    write_whole(&out.join(REPORT), format!("{:#}\n", serde_json::json!(report)).as_bytes())
}

fn copy(engine: &Path, out: &Path) -> Result<()> {
    fs::create_dir_all(out).map_err(Error::io(out))?;
    for name in [MANIFEST.to_owned()].into_iter().chain(Manifest::read(engine)?.files.into_keys()) {
        let aside = tempfile::NamedTempFile::new_in(out).map_err(Error::io(out))?;
        fs::copy(engine.join(&name), aside.path()).map_err(Error::io(&out.join(&name)))?;
        aside.persist(out.join(&name)).map_err(|failure| Error::io(out)(failure.error))?;
    }
    Ok(())
}
