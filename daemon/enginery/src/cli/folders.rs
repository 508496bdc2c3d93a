//! The commands that write a new folder: `enginery init` and `enginery backup`.

use std::fs;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use clap::Args;
use enginery_base::error::{Error, Result};
use enginery_base::state::claims::Claims;
use enginery_base::state::{State, private, sync, write_whole};
use enginery_base::{engine_files, host};
use enginery_controller::store::Store;
use serde_json::json;

use super::queries::answer;
use super::{Outcome, StateFolder};

const STARTER: &str = include_str!("../../../../jobs/smollm2.yaml");
const SCHEMA: &str = ".job.schema.json";

#[derive(Args)]
pub struct Init {
    #[arg(default_value = "jobs")]
    folder: PathBuf,
}

#[derive(Args)]
pub struct Backup {
    /// A new folder, which can later be a daemon's --state
    #[arg(value_name = "DIR")]
    to: PathBuf,
    #[command(flatten)]
    state: StateFolder,
}

impl Init {
    pub fn run(self, json: bool) -> Outcome {
        let (starter, folder) = (self.folder.join("smollm2.yaml"), self.folder.display());
        if starter.symlink_metadata().is_ok() {
            return Err(Error::usage(
                format!("{} is there already", starter.display()),
                "name another folder",
            ));
        }
        write_whole(&self.folder.join(SCHEMA), format!("{:#}\n", enginery_spec::schema()).as_bytes())?;
        write_whole(&starter, STARTER.replace("../schemas/job.schema.json", SCHEMA).as_bytes())?;
        let text = format!(
            "wrote {}; start `enginery run {folder}`, and then `enginery wait smollm2` and `enginery chat`",
            starter.display()
        );
        answer(json, &json!({ "spec": starter.to_string_lossy() }), &text)
    }
}

impl Backup {
    pub async fn run(self, json: bool) -> Outcome {
        let (from, to) = (self.state.open()?, State::new(Some(&self.to))?);
        if !from.database().exists() {
            return Err(Error::usage(
                format!("{} is not a daemon's state folder", from.path().display()),
                "check --state",
            ));
        } else if fs::read_dir(to.path()).is_ok_and(|mut all| all.next().is_some()) {
            return Err(Error::usage(format!("{} is not empty", self.to.display()), "name a new folder"));
        }
        // Engines are on disk before their rows, so those of the copied rows are all there afterwards.
        let (claims, aside) = (Claims::default(), to.database().with_extension("partial"));
        for name in from.engine_names() {
            claims.add(&from, &name).await;
        }
        private::create_folder(to.path()).map_err(Error::io(to.path()))?;
        to.make_private()?;
        Store::copy(&from, &aside).await?;
        private::close(&aside)?;
        let engines = from.engine_names();
        for name in &engines {
            let (own, copied) = (from.engine(name), to.engine(name));
            engine_files::names_within(&own)
                .iter()
                .try_for_each(|file| copy(&own.join(file), &copied.join(file)))?;
        }
        if from.replicas_key().exists() {
            copy(&from.replicas_key(), &to.replicas_key())?;
        }
        for entry in walkdir::WalkDir::new(to.path()).into_iter().flatten() {
            sync(entry.path())?;
        }
        // Only a whole backup has a database.
        fs::rename(&aside, to.database()).map_err(Error::io(&aside))?;
        sync(to.path())?;
        let (bytes, count) = (host::size(to.path()), engines.len());
        let text = format!("{} has the database and {count} engines, {}", self.to.display(), ByteSize(bytes));
        answer(json, &json!({ "engines": engines, "bytes": bytes }), &text)
    }
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.with_file_name(""))
        .and_then(|()| fs::copy(from, to))
        .map(drop)
        .map_err(Error::io(to))
}
