//! `enginery devices`.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use enginery_base::error::Result;
use enginery_base::terminal::table;
use enginery_targets::devices::Catalog;

use super::{Outcome, print};

#[derive(Args)]
pub struct Devices {
    /// A YAML file of further devices that `target.device` can name
    #[arg(long, value_name = "FILE", env = "ENGINERY_DEVICES_FILE")]
    devices: Option<PathBuf>,
}

impl Devices {
    pub fn catalog(&self) -> Result<Catalog> {
        Catalog::load(self.devices.as_deref())
    }

    pub fn run(self, json: bool) -> Outcome {
        let catalog = self.catalog()?;
        let mut rows = vec![["DEVICE", "HARDWARE", "MEMORY", "COUNT", "BFLOAT16", "FP8"].map(String::from)];
        rows.extend(catalog.0.iter().map(|(name, device)| {
            let [bfloat16, fp8] = [device.bfloat16 != Some(false), device.fp8 == Some(true)]
                .map(|has| if has { "yes" } else { "no" }.into());
            let count = device.count.map_or("any".into(), |count| count.to_string());
            [name.clone(), device.hardware.to_string(), device.memory.clone(), count, bfloat16, fp8]
        }));
        if json {
            print::json(&catalog)
        } else {
            print::line(&table(&rows))
        }
        Ok(ExitCode::SUCCESS)
    }
}
