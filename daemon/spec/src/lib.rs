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

pub use self::file::{Document, read};
pub use self::inputs::{confine, is_relative};
pub use self::job::Job;
pub use self::job_digests::Settings;
pub use self::keys::Spec;
pub use self::keys::publish::Publish;
pub use self::keys::serve::{Serve, SpecialTokens, TokenIds, Tokenization};
pub use self::keys::target::{Hardware, Options, Runtime};
pub use self::labels::{Labels, Selector};
pub use self::location::{LineProblem, Place, excerpt};
pub use self::names::{NAME_RULE, default_name, is_hub_id, is_name, is_revision};
pub use self::origin::{DATASETS, EnginePin, Origin};
pub use self::outline::{Effect, KeyChange, Outline};
pub use self::schema::schema;
pub use self::sdk::Requirement;
pub use self::text_file::{MAX_SPEC_BYTES, text_of};
