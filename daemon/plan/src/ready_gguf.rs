//! Reads the headers and the chat template of a ready GGUF, which is a model that comes as a GGUF already.

use enginery_base::error::Result;
use enginery_model::WeightsMetadata;
use enginery_model::header::gguf::GgufMetadata;
use enginery_model::text::TemplateSources;

/// Returns the header of each part of a ready GGUF. A checkpoint has none.
pub fn tables(parts: &WeightsMetadata) -> Vec<&GgufMetadata> {
    parts.headers.iter().filter_map(|header| header.gguf.as_deref()).collect()
}

/// Returns the engine's one chat template: the spec's, else that of the files beside the GGUF, else that inside it. It
/// is `None` if there is none, or if the files also have a template for tools. The engine then takes both templates
/// from the files.
pub fn chat_template(spec_template: Option<&str>, parts: &WeightsMetadata) -> Result<Option<String>> {
    if let Some(template) = spec_template {
        return Ok(Some(template.into()));
    }
    let metadata_text = |key: &str| Some(tables(parts).first()?.get(key).as_str()?.to_owned());
    Ok(match TemplateSources::find(&parts.files)? {
        Some(TemplateSources { for_tools: Some(_), .. }) => None,
        Some(templates) => Some(templates.default),
        None => TemplateSources::from_gguf(metadata_text).map(|templates| templates.default),
    })
}
