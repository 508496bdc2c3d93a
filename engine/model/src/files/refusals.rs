//! Refuses files and keys that change what `transformers` does, and that Enginery does not follow.

use serde_json::Value;

use super::listing::Files;
use super::names::*;
use super::selection::FolderKind;
use crate::text::TemplateSources;
use crate::{Problem, Result};

/// Flags of `tokenizer_config.json`, each with what it does.
const REFUSED_FLAGS: [(&str, &str); 2] = [
    ("split_special_tokens", "splits the chat template's own tokens into pieces"),
    (
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
        "takes spaces out of replies",
    ),
];

impl FolderKind<'_> {
    /// Refuses a model whose small files ask for something that is not supported. `files` holds the small files
    /// among those that are `available`.
    pub fn check_companions(self, files: &Files, available: &[&str]) -> Result<()> {
        if self == Self::Checkpoint {
            check_no_adapter(available)?;
        }
        let unread_tokenizer = UNREAD_TOKENIZERS.iter().find(|name| available.contains(name));
        if let Some(name) = unread_tokenizer
            && !files.has_tokenizer()
            && !self.is_gguf()
        {
            let hint = "add a tokenizer.json: `save_pretrained` of a tokenizer in transformers writes one";
            return Err(Problem::new(format!("{name}: a tokenizer in this form is not read"), hint).into());
        }
        if self != Self::Adapter
            && files.has(TOOLS_TEMPLATE)
            && TemplateSources::in_tokenizer_files(files)?.is_none()
        {
            let message = format!("{TOOLS_TEMPLATE}: there is no template for chats without tools beside it");
            return Err(Problem::new(message, format!("add a {CHAT_TEMPLATE}")).into());
        }
        Ok(check_tokenizer_config(&Value::Object(files.object(TOKENIZER_CONFIG)?))?)
    }
}

/// Refuses an adapter beside the weights. `transformers` applies it, but tools also leave one beside weights that
/// have it merged in, and no file tells which is the case.
fn check_no_adapter(available: &[&str]) -> Result<(), Problem> {
    let has_adapter =
        available.contains(&ADAPTER_CONFIG) && ADAPTER_WEIGHTS.iter().any(|name| available.contains(name));
    if !has_adapter {
        return Ok(());
    }
    Err(Problem::new(
        format!(
            "{ADAPTER_CONFIG} lies beside the model's weights, and `transformers` would apply that adapter to them"
        ),
        "name the same folder or repository in `model.lora` too; give it `scale: 0` if the weights have it merged in",
    ))
}

fn check_tokenizer_config(settings: &Value) -> Result<(), Problem> {
    if let Some((key, effect)) = REFUSED_FLAGS.iter().find(|(key, _)| settings[key] == true) {
        let message = format!("{TOKENIZER_CONFIG}: `{key}` is not supported, as it {effect}");
        return Err(Problem::new(message, "remove the key"));
    }
    let mut tokenizer_files =
        settings["fast_tokenizer_files"].as_array().into_iter().flatten().filter_map(Value::as_str);
    if let Some(name) = tokenizer_files.find(|name| *name != TOKENIZER) {
        return Err(Problem::new(
            format!("{TOKENIZER_CONFIG}: `fast_tokenizer_files` names `{name:.100}`, which is not read"),
            format!("save the right file as {TOKENIZER}, and remove the key"),
        ));
    }
    Ok(())
}
