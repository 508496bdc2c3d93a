//! What each model family must define.

use super::location::TensorLocation;
use crate::config::Config;
use crate::{Description, Role};

/// A naming scheme: it tells where a checkpoint has the tensor for a role.
pub type Locate = fn(&Description, Role) -> TensorLocation;

/// Turns a stored tensor's name into the form that the namings use, or gives `None` for a tensor that plays no part.
pub type Rename = fn(&str) -> Option<String>;

/// The models that share a `model_type` in `config.json`.
#[derive(Clone, Copy)]
pub struct Family {
    pub model_type: &'static str,
    /// Reads the config, and records its problems in it.
    pub describe: fn(&mut Config) -> Description,
    /// Every way in which checkpoints name the tensors. The first is that of `save_pretrained`.
    pub namings: &'static [Locate],
    pub canonical_name: Rename,
    /// This replaces `canonical_name` for a reranker, whose head is made of tensors that other checkpoints do not use.
    pub reranker_name: Option<Rename>,
    /// Whether the checkpoint holds more than a language model, whose keys are then in `text_config`.
    pub is_multimodal: bool,
}

impl Family {
    /// A family whose stored names are canonical already.
    pub(super) const fn new(
        model_type: &'static str,
        describe: fn(&mut Config) -> Description,
        namings: &'static [Locate],
    ) -> Self {
        Self {
            model_type,
            describe,
            namings,
            canonical_name: |name| Some(name.into()),
            reranker_name: None,
            is_multimodal: false,
        }
    }

    /// The same family, as the language model of a multimodal checkpoint with this `model_type`.
    pub(super) const fn multimodal(self, model_type: &'static str) -> Self {
        Self { model_type, canonical_name: language_model_name, is_multimodal: true, ..self }
    }
}

/// Drops the tensors for images and sound, and takes the prefix off those of the language model.
fn language_model_name(name: &str) -> Option<String> {
    const OTHER_MODULES: &[&str] = &[
        "vision_tower",
        "visual",
        "multi_modal_projector",
        "mm_projector",
        "vision_embedder",
        "embed_vision",
        "audio_tower",
        "embed_audio",
    ];
    if name.split('.').any(|module| OTHER_MODULES.contains(&module)) {
        return None;
    }
    Some(name.replace("language_model.", ""))
}
