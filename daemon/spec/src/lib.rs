//! Reads the specs that users write into the jobs that they define.
//!
//! A file goes through these steps: `yaml` parses it into a tree with line numbers, `extends` merges each spec over
//! its base, `check` compares the tree with the schema of `keys` and deserializes it, `rules` refuses keys that do not
//! go together, and `job_reader` reads the other files that the spec names.

mod cases;
mod check;
mod extends;
mod file;
mod inputs;
mod job;
mod job_digests;
mod job_reader;
mod keys;
mod labels;
pub mod likeness;
mod location;
mod names;
mod origin;
mod outline;
pub mod quantization;
mod rules;
mod schema;
mod sdk;
mod short_forms;
pub mod table;
mod text_file;
pub mod yaml;

pub use self::file::{SpecDocument, read_spec_file};
pub use self::inputs::{is_relative, require_inside_commit};
pub use self::job::Job;
pub use self::job_digests::JobSettings;
pub use self::keys::Spec;
pub use self::keys::publish::Publish;
pub use self::keys::serve::{Serve, SpecialTokens, TokenIds, Tokenization};
pub use self::keys::target::{Hardware, Runtime, RuntimeKind, RuntimeOptions};
pub use self::labels::{Labels, Selector};
pub use self::location::{LineProblem, SpecLocation, excerpt};
pub use self::names::{NAME_RULE, default_job_name, is_hub_id, is_job_name, is_revision};
pub use self::origin::{DATASET_PREFIX, EnginePin, Origin};
pub use self::outline::{ChangeEffect, KeyChange, Outline};
pub use self::schema::job_schema;
pub use self::sdk::VersionRequirement;
pub use self::text_file::{MAX_SPEC_BYTES, read_text_file};
