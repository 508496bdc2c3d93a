//! Plans an engine for the embedded runtime: the GGUF's types, and its split over devices.

mod contents;
mod host_experts;
mod quantization;
mod split;
mod tensor_types;

pub use self::contents::plan_gguf;
pub use self::host_experts::HostExperts;
pub use self::split::choose_split;
