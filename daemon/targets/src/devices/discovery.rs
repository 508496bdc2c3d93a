//! Finds the accelerators of this host.

use std::fs;
use std::path::Path;

use enginery_runtime::llama::{self, Gpu};
use enginery_spec::Hardware;

/// A range in a visibility variable is cut to this many devices.
const MAX_RANGE_LENGTH: usize = 4096;
const CORES_PER_NEURON_DEVICE: usize = 2;

/// Lists the GPUs of this kind that the embedded runtime can use.
pub fn gpus(hardware: Hardware) -> Vec<Gpu> {
    llama::gpus().into_iter().filter(|gpu| gpu.backend() == hardware.to_string()).collect()
}

/// Returns the environment variable that tells a vendor's runtime which devices to use.
pub fn visibility_variable(hardware: Hardware) -> Option<&'static str> {
    match hardware {
        Hardware::Cuda => Some("CUDA_VISIBLE_DEVICES"),
        Hardware::Rocm => Some("HIP_VISIBLE_DEVICES"),
        Hardware::Ascend => Some("ASCEND_RT_VISIBLE_DEVICES"),
        Hardware::Neuron => Some("NEURON_RT_VISIBLE_CORES"),
        Hardware::Auto | Hardware::Cpu | Hardware::Metal | Hardware::Vulkan => None,
    }
}

/// Names the devices that a vendor's runtime may use here. `variable_value` is the value of its
/// [`visibility_variable`]; without one, all devices are visible.
pub fn visible_device_names(hardware: Hardware, variable_value: Option<String>) -> Vec<String> {
    match variable_value {
        Some(list) => parse_device_list(&list),
        None => (0..count_devices(hardware)).map(|index| index.to_string()).collect(),
    }
}

/// Reads a list such as `0,2-3,GPU-8f6c`. `-1` is CUDA's way to say that there is none.
fn parse_device_list(list: &str) -> Vec<String> {
    let mut names = Vec::new();
    for item in list.split(',').map(str::trim) {
        if item.is_empty() || item == "-1" {
            continue;
        }
        match parse_range(item) {
            Some(range) => names.extend(range.take(MAX_RANGE_LENGTH).map(|index| index.to_string())),
            None => names.push(item.to_owned()),
        }
    }
    names
}

fn parse_range(text: &str) -> Option<std::ops::RangeInclusive<usize>> {
    let (first, last) = text.split_once('-')?;
    Some(first.parse().ok()?..=last.parse().ok()?)
}

/// Counts by the drivers' device files, so that no vendor's library has to be loaded.
fn count_devices(hardware: Hardware) -> usize {
    match hardware {
        Hardware::Cuda => count_numbered_files("/dev", "nvidia"),
        Hardware::Rocm if Path::new("/dev/kfd").exists() => count_numbered_files("/dev/dri", "renderD"),
        Hardware::Ascend => count_numbered_files("/dev", "davinci"),
        Hardware::Neuron => CORES_PER_NEURON_DEVICE * count_numbered_files("/dev", "neuron"),
        _ => 0,
    }
}

/// Counts the files whose name is `prefix` and a number.
fn count_numbered_files(folder: &str, prefix: &str) -> usize {
    let Ok(entries) = fs::read_dir(folder) else {
        return 0;
    };
    let is_numbered =
        |name: &str| name.strip_prefix(prefix).is_some_and(|rest| rest.parse::<usize>().is_ok());
    entries.flatten().filter(|entry| is_numbered(&entry.file_name().to_string_lossy())).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_has_numbers_ranges_and_names() {
        assert_eq!(parse_device_list("0, 2-4,GPU-8f6c,"), ["0", "2", "3", "4", "GPU-8f6c"]);
        assert!(parse_device_list("-1").is_empty());
        assert_eq!(parse_device_list("0-99999999").len(), MAX_RANGE_LENGTH);
    }
}
