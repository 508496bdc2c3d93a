//! Reads and writes YAML.
//!
//! `serde_yaml` writes all YAML, reads the built-in files, and deserializes the users' files once they are checked.
//! Those files are first parsed into a [`YamlNode`] tree by `saphyr-parser`, for what `serde_yaml` cannot give:
//!
//! - the line of every key, which must survive `extends` and lets all errors be reported at once;
//! - each scalar as it was typed before its type is known, so that the revision `1e3` stays text;
//! - limits on the depth and the size of a document with its aliases expanded;
//! - the right value for an alias whose anchor's name is defined twice.

mod node;
mod parse;
mod write;

pub(crate) use self::node::join_key;
pub use self::node::{MapEntry, NodeKind, YamlNode};
pub use self::parse::parse_documents;
pub use self::write::to_string;
