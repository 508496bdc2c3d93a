//! Tells why a config of no known family is refused, and what would work in its place.

use super::all_families;
use crate::Problem;
use crate::config::{Config, is_truthy};
use crate::files::CONFIG;

/// The endings of classes that neither continue a text, nor embed or rank one.
const OTHER_TASKS: [&str; 9] = [
    "ImageClassification",
    "AudioClassification",
    "VideoClassification",
    "TokenClassification",
    "QuestionAnswering",
    "ObjectDetection",
    "Segmentation",
    "DepthEstimation",
    "ForCTC",
];
const SERVED_KINDS_HINT: &str = "name a model that continues a text, or an embedding model";

/// A ready GGUF is suggested only for a kind of model that one could serve.
pub fn explain(config: &Config, model_type: Option<&str>) -> Problem {
    let problem = |cause: String, hint: String| Problem::new(format!("{CONFIG}: {cause}"), hint);
    let supported = all_families().map(|family| family.model_type).collect::<Vec<_>>().join(", ");
    let Some(model_type) = model_type else {
        let hint = format!("set it in `model.overrides`, if the model is one of {supported}");
        return problem("`model_type` is missing".into(), hint);
    };
    let class = config.peek("architectures").and_then(|classes| classes[0].as_str()).unwrap_or_default();
    if OTHER_TASKS.iter().any(|task| class.ends_with(task)) {
        let cause = format!("`architectures` names `{class:.100}`, which gives neither text nor embeddings");
        return problem(cause, SERVED_KINDS_HINT.into());
    }
    if config.peek("is_encoder_decoder").is_some_and(is_truthy) {
        let cause = format!("`{model_type:.100}` is an encoder with a decoder, which cannot be served");
        return problem(cause, SERVED_KINDS_HINT.into());
    }
    let hint = format!(
        "if llama.cpp runs it, name a ready GGUF of it in `model.file`, as in `model: {{hub: OWNER/NAME-GGUF, file: \
         NAME.gguf}}`. The architectures that are compiled are {supported}"
    );
    problem(format!("the architecture `{model_type:.100}` is not supported"), hint)
}
