//! Chooses which of Enginery's own CPU kernels run in place of ggml's.

use std::sync::OnceLock;

use enginery_kernels::{InstructionSet, Setup};
use enginery_model::Problem;

use super::library::init;

const VARIABLE: &str = "ENGINERY_KERNELS";

static IN_USE: OnceLock<InstructionSet> = OnceLock::new();

/// The instruction set that the environment asks for, or `None` for ggml's kernels.
pub fn wanted_instruction_set() -> Result<Option<InstructionSet>, Problem> {
    let value = std::env::var_os(VARIABLE).unwrap_or_default();
    let available: Vec<InstructionSet> = InstructionSet::available().collect();
    choose(&value.to_string_lossy(), &available)
}

fn choose(setting: &str, available: &[InstructionSet]) -> Result<Option<InstructionSet>, Problem> {
    let name = setting.trim().to_lowercase();
    match name.as_str() {
        "" | "auto" => return Ok(available.first().copied()),
        "off" => return Ok(None),
        _ => {}
    }
    if let Some(set) = available.iter().find(|set| set.name() == name) {
        return Ok(Some(*set));
    }
    let mut choices = vec!["auto", "off"];
    choices.extend(available.iter().map(|set| set.name()));
    Err(Problem::new(
        format!("{VARIABLE} is {setting:?}"),
        format!("on this processor, set it to one of: {}", choices.join(", ")),
    ))
}

/// Hands the kernels to ggml. A bad setting installs none, and is reported before any model loads.
pub(super) fn install(ggml_has_amx: bool) {
    let Ok(Some(instruction_set)) = wanted_instruction_set() else { return };
    // AMX multiplies faster than any vector instructions.
    if enginery_kernels::install(Setup { instruction_set, takes_products: !ggml_has_amx }) {
        IN_USE.get_or_init(|| instruction_set);
    }
}

/// The instruction set of the kernels in use, or `off` if only ggml's run.
pub fn own_kernels() -> &'static str {
    init();
    IN_USE.get().map_or("off", |set| set.name())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_setting_picks_among_the_processor_s_instruction_sets() {
        let available = [InstructionSet::AvxVnni, InstructionSet::Avx2];
        assert_eq!(choose("", &available).unwrap(), Some(InstructionSet::AvxVnni));
        assert_eq!(choose("AVX2 ", &available).unwrap(), Some(InstructionSet::Avx2));
        assert_eq!(choose("Off", &available).unwrap(), None);
        assert_eq!(choose("auto", &[]).unwrap(), None);
        let problem = choose("avx512-vnni", &available).unwrap_err();
        assert!(problem.hint.ends_with("auto, off, avx-vnni, avx2"), "{}", problem.hint);
    }
}
