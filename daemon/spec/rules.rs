//! What a spec must meet beyond its schema.

use enginery_gate::Skip;

use super::check::excerpt;
use super::keys::Model;
use super::yaml::Node;
use super::{Fault, Spec};

pub const NAME_RULE: &str =
    "a name has 1 to 100 letters, digits, `.`, `_` or `-`, and starts with a letter or a digit";

pub fn is_name(name: &str) -> bool {
    name.chars().count() <= 100
        && name.starts_with(char::is_alphanumeric)
        && name.chars().all(|c| c.is_alphanumeric() || "._-".contains(c))
}

/// The Hub's own rule. It also keeps an id from leaving the cache folder.
pub fn is_hub_id(id: &str) -> bool {
    let part = |part: &str| {
        (1..=96).contains(&part.len())
            && !part.starts_with(['.', '-'])
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    id.split('/').count() <= 2 && id.split('/').all(part) && !id.contains("..") && !id.contains("--")
}

pub fn is_revision(revision: &str) -> bool {
    revision.len() <= 200
        && revision.split('/').all(|part| !part.is_empty() && !part.starts_with('.'))
        && !revision.contains(|c: char| c.is_control() || c.is_whitespace() || c == '\\')
}

pub fn faults(spec: &Spec, root: &Node) -> Vec<Fault> {
    let mut faults = Vec::new();
    let mut refuse =
        |key: &str, message: String, hint: &str| faults.push(Fault::new(root.line_of(key), message, hint));
    model(&spec.model, &mut refuse);

    let quantization = &spec.quantization;
    if quantization.method.is_some()
        && quantization.weights.is_some_and(|weights| weights.format().bits() >= 16)
    {
        let message = "`quantization.method` has no effect on float weights";
        refuse("quantization.method", message.into(), "remove it, or choose an integer type");
    }

    let validate = &spec.validate;
    let limits = [
        ("max_kl", validate.max_kl, Skip::Kl),
        ("max_kl_p99", validate.max_kl_p99, Skip::Kl),
        ("min_top1", validate.min_top1, Skip::Top1),
        ("max_perplexity", validate.max_perplexity, Skip::Perplexity),
        ("min_tokens_per_second", validate.min_tokens_per_second, Skip::Speed),
    ];
    for (key, _, _) in
        limits.iter().filter(|(_, limit, check)| limit.is_some() && validate.skip.contains(check))
    {
        let key = format!("validate.{key}");
        refuse(&key, format!("`{key}` is set, but `validate.skip` names its check"), "remove one of the two");
    }
    for (index, prompt) in validate.prompts.iter().enumerate() {
        if prompt.chat.is_some() == prompt.prompt.is_some() {
            let message = format!("`validate.prompts[{index}]` needs either `chat` or `prompt`");
            refuse(
                &format!("validate.prompts.{index}"),
                message,
                "`chat` goes through the chat template; `prompt` does not",
            );
        }
    }

    for (index, alias) in spec.serve.iter().flat_map(|serve| &serve.aliases).enumerate() {
        // Wider than a job's name, so that an alias can stand in for `owner/model:tag` of another server.
        if !(1..=200).contains(&alias.len()) || alias.contains(|c: char| c.is_control() || c.is_whitespace())
        {
            let message = format!("`{}` in `serve.aliases` cannot be an alias", excerpt(alias));
            refuse(
                &format!("serve.aliases.{index}"),
                message,
                "an alias has 1 to 200 characters and no spaces",
            );
        }
    }
    faults
}

fn model(model: &Model, refuse: &mut impl FnMut(&str, String, &str)) {
    match (&model.hub, &model.path) {
        (Some(id), None) if !is_hub_id(id) => refuse(
            "model.hub",
            format!("`model`: `{}` is not the id of a model on the Hub", excerpt(id)),
            "write `owner/name`, not a URL; a folder goes in `model.path`, and a revision in `model.revision`",
        ),
        (None, Some(_)) if model.revision.is_some() => {
            refuse("model.revision", "`model.revision` has no effect on a folder".into(), "remove it");
        }
        (Some(_), None) | (None, Some(_)) => {}
        _ => {
            refuse("model", "`model` needs either `hub` or `path`".into(), "for example: `model: owner/name`")
        }
    }
    if let Some(revision) = model.revision.as_ref().filter(|revision| !is_revision(revision)) {
        let message = format!("`model.revision` cannot be `{}`", excerpt(revision));
        refuse("model.revision", message, "name a branch, a tag or a commit");
    }
}
