//! What is served beside an engine: its adapters and its draft. Each is a folder like an engine's, so a change to
//! one compiles nothing else.

use std::collections::BTreeMap;

use enginery_runtime::Load;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The subfolder that holds the adapters and the draft, in a folder that `enginery build` wrote.
pub const ATTACHMENTS_FOLDER: &str = "attached";

/// The folder of an adapter or a draft model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Attachment {
    /// The name of its folder.
    pub id: String,
    /// The digest of the weights that were gated.
    pub sha256: String,
}

/// The draft model for speculative decoding.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DraftAttachment {
    #[serde(flatten)]
    pub files: Attachment,
    pub model: String,
    pub load: Load,
    /// The time of one of its tokens, as a share of the engine's.
    pub cost: f32,
}

/// All that is served beside an engine.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Attachments {
    /// The adapters, by the names that the spec gives them.
    pub adapters: BTreeMap<String, Attachment>,
    pub draft: Option<DraftAttachment>,
}

impl Attachments {
    pub fn all(&self) -> impl Iterator<Item = &Attachment> {
        self.adapters.values().chain(self.draft.iter().map(|draft| &draft.files))
    }
}
