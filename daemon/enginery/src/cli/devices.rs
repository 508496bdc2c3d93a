//! `enginery devices`: the devices that `target.device` can name.

use std::path::PathBuf;

use clap::Args;
use enginery_base::error::Result;
use enginery_base::terminal::table;
use enginery_targets::devices::DeviceCatalog;

use super::exit::CommandResult;
use super::print;

#[derive(Args)]
pub struct DevicesCommand {
    /// A YAML file of further devices that `target.device` can name
    #[arg(long, value_name = "FILE", env = "ENGINERY_DEVICES_FILE")]
    devices: Option<PathBuf>,
}

impl DevicesCommand {
    pub fn catalog(&self) -> Result<DeviceCatalog> {
        DeviceCatalog::load(self.devices.as_deref())
    }

    pub fn run(self, json: bool) -> CommandResult {
        let catalog = self.catalog()?;
        let mut rows = vec![["DEVICE", "HARDWARE", "MEMORY", "COUNT", "BFLOAT16", "FP8"].map(String::from)];
        for (name, device) in &catalog.0 {
            rows.push([
                name.clone(),
                device.hardware.to_string(),
                device.memory.clone(),
                device.count.map_or("any".into(), |count| count.to_string()),
                yes_or_no(device.bfloat16.unwrap_or(true)),
                yes_or_no(device.fp8.unwrap_or(false)),
            ]);
        }
        Ok(print::result(json, &catalog, &table(&rows)))
    }
}

fn yes_or_no(value: bool) -> String {
    if value { "yes" } else { "no" }.into()
}
