//! What a spec must meet beyond its schema.

use std::time::Duration;

use enginery_base::clock;
use enginery_base::engine_files::{is_file_name, published_folder};
use enginery_gate::{Metric, Skip};
use enginery_model::files;

use crate::check::excerpt;
use crate::keys::{Model, Source};
use crate::yaml::Node;
use crate::{EnginePin, Fault, Spec, quantization, runtimes, select, serve};

const MAX_LABELS: usize = 64;
const TIMES: std::ops::RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(366 * 86_400);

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

pub fn is_file(file: &str) -> bool {
    file.len() <= 500 && files::is_used(file) && (file.ends_with(".gguf") || file.ends_with(".npz"))
}

pub fn faults(spec: &Spec, root: &Node) -> Vec<Fault> {
    let mut faults = Vec::new();
    let mut refuse =
        |key: &str, message: String, hint: &str| faults.push(Fault::new(root.line_of(key), message, hint));
    model(&spec.model, &mut refuse);
    ready(spec, &mut refuse);
    let reference = spec.validate.reference.iter().map(|reference| ("validate.reference".into(), reference));
    let served = spec.serve.iter().flat_map(|serve| serve.sources());
    spec.model
        .adapters()
        .chain(reference)
        .chain(served)
        .for_each(|(key, other)| source(&key, other, &mut refuse));

    let idle_unload = spec.serve.as_ref().and_then(|serve| serve.idle_unload.as_ref());
    for (key, time) in [("model.follow", spec.model.follow.as_ref()), ("serve.idle_unload", idle_unload)] {
        if let Some(time) = time.filter(|time| !clock::duration(time).is_ok_and(|time| TIMES.contains(&time)))
        {
            let message =
                format!("`{key}` must be a time from a second to a year, but it is `{}`", excerpt(time));
            refuse(key, message, "write it as 30s, 10m or 6h");
        }
    }
    if idle_unload.is_some() && spec.serve.as_ref().is_some_and(|serve| serve.pinned) {
        let message = "`serve.idle_unload` has no effect on a job that is `pinned`";
        refuse("serve.idle_unload", message.into(), "remove one of the two");
    }
    if spec.labels.len() > MAX_LABELS {
        refuse("labels", format!("`labels` has more than the limit of {MAX_LABELS}"), "remove some");
    }
    if let Some((key, _)) =
        spec.labels.iter().find(|(key, value)| !select::is_word(key) || !select::is_word(value))
    {
        refuse("labels", format!("`labels.{}` cannot be selected", excerpt(key)), select::WORD_RULE);
    }

    runtimes::faults(spec, &mut refuse);
    quantization::faults(spec, &mut refuse);
    spec.publish.iter().for_each(|publish| publish.faults(&mut refuse));
    serve::faults(spec, &mut refuse);

    let validate = &spec.validate;
    let limits = [
        ("max_kl", validate.max_kl, Skip::Kl),
        ("max_kl_p99", validate.max_kl_p99, Skip::Kl),
        ("min_top1", validate.min_top1, Skip::Top1),
        ("min_cosine", validate.min_cosine, Skip::Cosine),
        ("max_perplexity", validate.max_perplexity, Skip::Perplexity),
        ("min_tokens_per_second", validate.min_tokens_per_second, Skip::Speed),
    ];
    for (key, _, _) in
        limits.iter().filter(|(_, limit, check)| limit.is_some() && validate.skip.contains(check))
    {
        let key = format!("validate.{key}");
        refuse(&key, format!("`{key}` is set, but `validate.skip` names its check"), "remove one of the two");
    }
    if validate
        .eval
        .as_ref()
        .is_some_and(|eval| eval.metric == Some(Metric::Loss) && eval.max_new_tokens.is_some())
    {
        let key = "validate.eval.max_new_tokens";
        refuse(key, format!("`{key}` has no effect on `loss`"), "remove it");
    }
    if validate
        .eval
        .as_ref()
        .is_some_and(|eval| eval.metric != Some(Metric::Loss) && eval.max_regression > Some(1.0))
    {
        let key = "validate.eval.max_regression";
        refuse(key, format!("`{key}` is a share of the cases, from 0 to 1"), "write 5% as 0.05");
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
    match (&model.hub, &model.path, &model.engine) {
        (Some(id), None, None) if !is_hub_id(id) => refuse(
            "model.hub",
            format!("`model`: `{}` is not the id of a model on the Hub", excerpt(id)),
            "write `owner/name`, not a URL; a folder goes in `model.path`, a revision in `model.revision`, and a pin in `model.engine`",
        ),
        (None, None, Some(pin)) if pin.parse::<EnginePin>().is_err() => refuse(
            "model.engine",
            format!("`model.engine` must be `ID@DIGEST`, but it is `{}`", excerpt(pin)),
            "`enginery pin JOB` prints the line",
        ),
        (Some(_), None, None) => {
            let is_commit = |at: &String| at.len() == 40 && at.bytes().all(|byte| byte.is_ascii_hexdigit());
            if model.follow.is_some() && model.revision.as_ref().is_some_and(is_commit) {
                let message = "`model.follow` has no effect on a revision that is a commit";
                refuse("model.follow", message.into(), "remove it, or name a branch");
            }
        }
        (None, Some(_), None) | (None, None, Some(_)) => {
            let what = if model.path.is_some() { "a folder" } else { "a pinned engine" };
            for (key, value) in [("model.revision", &model.revision), ("model.follow", &model.follow)] {
                value
                    .iter()
                    .for_each(|_| refuse(key, format!("`{key}` has no effect on {what}"), "remove it"));
            }
        }
        _ => refuse(
            "model",
            "`model` needs either `hub` or `path` or `engine`, and only one of them".into(),
            "for example: `model: owner/name`",
        ),
    }
    if let Some(revision) = model.revision.as_ref().filter(|revision| !is_revision(revision)) {
        let message = format!("`model.revision` cannot be `{}`", excerpt(revision));
        refuse("model.revision", message, "name a branch, a tag or a commit");
    }
}

fn source(key: &str, source: &Source, refuse: &mut impl FnMut(&str, String, &str)) {
    let (cause, hint) = match (&source.hub, &source.path, &source.revision) {
        (Some(id), None, _) if !is_hub_id(id) => (
            format!(": `{}` is not the id of a repository on the Hub", excerpt(id)),
            "write `owner/name`, not a URL",
        ),
        (Some(_), None, Some(revision)) if !is_revision(revision) => {
            (format!(": the revision cannot be `{}`", excerpt(revision)), "name a branch, a tag or a commit")
        }
        (None, Some(_), Some(_)) => (": `revision` has no effect on a folder".into(), "remove it"),
        (Some(_), None, _) | (None, Some(_), None) => return,
        _ => {
            (" needs either `hub` or `path`, and only one of them".into(), "for example: `{path: ./adapter}`")
        }
    };
    refuse(key, format!("`{key}`{cause}"), hint);
}

/// Weights that are served as they are cannot be changed.
fn ready(spec: &Spec, refuse: &mut impl FnMut(&str, String, &str)) {
    let (model, (_, file)) = (&spec.model, spec.model.folder_and_file());
    let is_published =
        |file: &str| model.hub.is_some() && is_file_name(file) && published_folder(file).is_some();
    if let Some(file) = file.filter(|file| !is_file(file) && !is_published(file)) {
        let message = format!("`model.file` cannot be `{}`", excerpt(file));
        return refuse(
            "model.file",
            message,
            "name a .gguf or an .npz among the model's files, or the manifest.json of an engine on the Hub",
        );
    }
    let (is_gguf, is_pinned) = (file.is_some_and(|file| file.ends_with(".gguf")), model.engine.is_some());
    let keys = [
        ("model.file", is_pinned && file.is_some()),
        ("model.overrides", is_gguf && !model.overrides.is_empty()),
        ("model.lora", is_gguf && !model.lora.is_empty()),
        ("model.prompt_tuning", is_gguf && model.prompt_tuning.is_some()),
        ("quantization.weights", is_gguf && spec.quantization.weights.is_some()),
        ("quantization.method", is_gguf && spec.quantization.method.is_some()),
    ];
    let what = if is_pinned { "a pinned engine" } else { "a ready GGUF" };
    let details = spec.quantization.details().into_iter().map(|key| (format!("quantization.{key}"), is_gguf));
    for (key, _) in keys
        .map(|(key, is_idle)| (key.to_owned(), is_idle))
        .into_iter()
        .chain(details)
        .filter(|(_, is_idle)| *is_idle)
    {
        refuse(
            &key,
            format!("`{key}` has no effect on {what}"),
            "remove it, or name the checkpoint as the model",
        );
    }
}
