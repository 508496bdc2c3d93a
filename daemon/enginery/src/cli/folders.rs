//! The commands that write a new folder: `enginery init` and `enginery backup`.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use clap::Args;
use enginery_base::error::{Error, Result};
use enginery_base::state::claims::Claims;
use enginery_base::state::{StateFolder, private, sync_to_disk, write_atomically};
use enginery_base::{engine_files, host};
use enginery_controller::store::Store;
use enginery_model::counted;
use serde_json::json;

use super::exit::CommandResult;
use super::options::StateOption;
use super::print;

const STARTER_SPEC: &str = include_str!("../../../../jobs/smollm2.yaml");
/// Editors find the schema beside the spec, by a comment in its first line.
const SCHEMA_FILE: &str = ".job.schema.json";

#[derive(Args)]
pub struct InitCommand {
    #[arg(default_value = "jobs")]
    folder: PathBuf,
}

#[derive(Args)]
pub struct BackupCommand {
    /// A new folder, which can later be a daemon's --state
    #[arg(value_name = "DIR")]
    to: PathBuf,
    #[command(flatten)]
    state: StateOption,
}

impl InitCommand {
    pub fn run(self, json: bool) -> CommandResult {
        let spec_path = self.folder.join("smollm2.yaml");
        if spec_path.symlink_metadata().is_ok() {
            return Err(Error::usage(
                format!("{} is there already", spec_path.display()),
                "name another folder",
            ));
        }
        write_atomically(
            &self.folder.join(SCHEMA_FILE),
            format!("{:#}\n", enginery_spec::job_schema()).as_bytes(),
        )?;
        write_atomically(
            &spec_path,
            STARTER_SPEC.replace("../schemas/job.schema.json", SCHEMA_FILE).as_bytes(),
        )?;
        let text = format!(
            "wrote {}; start `enginery run {}`, and then `enginery wait smollm2` and `enginery chat`",
            spec_path.display(),
            self.folder.display()
        );
        Ok(print::result(json, &json!({ "spec": spec_path.to_string_lossy() }), &text))
    }
}

impl BackupCommand {
    pub async fn run(self, json: bool) -> CommandResult {
        let source = self.state.open()?;
        let backup = StateFolder::new(Some(&self.to))?;
        if !source.database().exists() {
            let message = format!("{} is not a daemon's state folder", source.path().display());
            return Err(Error::usage(message, "check --state"));
        }
        if fs::read_dir(backup.path()).is_ok_and(|mut entries| entries.next().is_some()) {
            return Err(Error::usage(format!("{} is not empty", self.to.display()), "name a new folder"));
        }
        let engines = copy_state(&source, &backup).await?;
        let bytes = host::total_file_size(backup.path());
        let text = format!(
            "{} has the database and {}, {}",
            self.to.display(),
            counted(engines.len(), "engine"),
            ByteSize(bytes)
        );
        Ok(print::result(json, &json!({ "engines": engines, "bytes": bytes }), &text))
    }
}

/// Copies the database, the engines and the pods' key, while a daemon may be running. Returns the engines' names.
async fn copy_state(source: &StateFolder, backup: &StateFolder) -> Result<BTreeSet<String>> {
    // The claims keep `gc` from removing an engine before it is copied.
    let claims = Claims::default();
    for name in source.engine_names() {
        claims.add(source, &name).await;
    }
    private::create_folder(backup.path()).map_err(Error::io(backup.path()))?;
    backup.make_private()?;
    let partial_database = backup.database().with_extension("partial");
    Store::copy(source, &partial_database).await?;
    private::restrict_to_owner(&partial_database)?;

    // An engine is on disk before a row names it. So listing the engines after the database is copied finds every
    // engine that the copy names.
    let engines = source.engine_names();
    for name in &engines {
        let folder = source.engine(name);
        for file in engine_files::list_file_names(&folder) {
            copy_file(&folder.join(&file), &backup.engine(name).join(&file))?;
        }
    }
    if source.replicas_key().exists() {
        copy_file(&source.replicas_key(), &backup.replicas_key())?;
    }
    for entry in walkdir::WalkDir::new(backup.path()).into_iter().flatten() {
        sync_to_disk(entry.path())?;
    }
    // The database gets its name last, so that only a complete backup has one.
    fs::rename(&partial_database, backup.database()).map_err(Error::io(&partial_database))?;
    sync_to_disk(backup.path())?;
    Ok(engines)
}

fn copy_file(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.with_file_name("")).map_err(Error::io(to))?;
    fs::copy(from, to).map_err(Error::io(to))?;
    Ok(())
}
