//! The gate of an engine for another runtime. Its files are read back, and run rank by rank on the reference.
//!
//! Names, orders and splits are stated here a second time, on purpose. If they were taken from the compiler, a mistake
//! there would cancel itself out.

mod context;
mod endpoint;
mod format;
mod hugging_face;
mod megatron;
mod megatron_arguments;
mod probes;
mod rank_file;
mod ranks;
mod replies;
mod simulation;
mod tensorrt;
mod tensorrt_linear;
mod vllm_config;
mod weights;

pub use self::endpoint::{EndpointReply, RuntimeEndpoint};
pub use self::format::ExportFormat;
pub use self::probes::NextTokenProbes;
pub use self::simulation::SimulatedVerdict;
