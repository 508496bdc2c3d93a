//! EmbeddingGemma, which is Gemma 3 with attention in both directions.

use super::{TensorLocation, gemma};
use crate::config::Config;
use crate::files::DENSE_FOLDERS;
use crate::{Description, Embedding, GgufArchitecture, PooledPart, Role};

/// The two share a `model_type`, so this describes either.
pub fn describe_gemma3_or_embedder(config: &mut Config) -> Description {
    let model = gemma::describe_gemma3(config);
    if !config.flag("use_bidirectional_attention") {
        return model;
    }
    if model.window.is_none() {
        let hint = "the runtime needs one in this architecture";
        config.refuse("`use_bidirectional_attention` is set, but no layer has a sliding window", hint);
    }
    let gguf = GgufArchitecture { name: "gemma-embedding", ..model.gguf };
    Description { gguf, embedding: Some(Embedding::default()), ..model }
}

/// Also finds the two Dense modules of `sentence-transformers`, whose tensors are named after their folders.
pub fn locate(model: &Description, role: Role) -> TensorLocation {
    let folder = match role {
        Role::Pooled(PooledPart::Dense) => DENSE_FOLDERS[0],
        Role::Pooled(_) => DENSE_FOLDERS[1],
        _ => return gemma::locate(model, role),
    };
    TensorLocation::whole(model, role, format!("{folder}.linear"))
}
