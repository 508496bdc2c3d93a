//! Decides what a spec would build, from metadata alone.
//!
//! [`plan`] is a function of a job, the metadata of its checkpoints and a [`HostInfo`]. It reads the checkpoints'
//! small files, such as the config and the tokenizer, but no weights, and it asks the host nothing.

mod cache_memory;
mod calibration;
mod checkpoint;
mod checks;
mod choices;
mod compilation;
mod context_length;
mod defaults;
pub mod derived_text;
mod embedded;
mod export;
mod host_info;
mod input;
mod inspect;
mod inspection;
mod limits;
mod load;
mod memory;
mod plan;
mod planner;
mod prebuilt;
mod problems;
pub mod ready_gguf;
mod resources;
mod serving;
mod sources;
mod split;
mod target;
#[cfg(test)]
mod tests;

pub use self::calibration::{CalibrationEstimate, MAX_SEARCH_ROUNDS};
pub use self::checkpoint::{CheckpointMetadata, StampedFolder};
pub use self::checks::{lost_window, require_no_known_fault};
pub use self::choices::{CompileChoices, CompileOutput};
pub use self::host_info::{HostDevice, HostInfo};
pub use self::input::PlanInput;
pub use self::limits::eval;
pub use self::plan::{Download, ModelProvenance, Plan};
pub use self::planner::plan;
pub use self::prebuilt::Prebuilt;
pub use self::problems::prefix_with_key;
pub use self::resources::{HostMemory, PlannedExport, PlannedKind, PodMemory, ToolNeeds};
pub use self::sources::{CalibrationDataset, Sources};
pub use self::split::PlannedRank;
