//! An export is an engine for a vendor's runtime. This module has its settings, and the commands that follow from them.

pub mod commands;
mod parsers;
mod settings;
mod shell;

pub use self::parsers::vllm_parser_flags;
pub use self::settings::{ExportRecipe, ExportSummary, LaunchOptions};
