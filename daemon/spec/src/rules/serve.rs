//! The rules for the keys under `serve`.

use super::violations::{REMOVE_IT, REMOVE_ONE, Violations};
use crate::keys::Spec;
use crate::location::excerpt;
use crate::names::{NAME_RULE, is_job_name};
use crate::quantization::parse_size;

const MAX_ADAPTERS: usize = 64;

pub fn check(spec: &Spec, violations: &mut Violations) {
    let Some(serve) = &spec.serve else {
        if spec.parallelism.data.is_some_and(|replicas| replicas > 1) {
            violations.add("parallelism.data", "has no effect with `serve: false`", REMOVE_IT);
        }
        return;
    };
    if let Some(text) = serve.prefix_cache_size()
        && parse_size(text).is_none()
    {
        violations.add_wrong_form("serve.prefix_cache", "a size", text, "write it as 512MiB or 2GB, or as 0");
    }
    if serve.use_cache == Some(false) {
        for key in serve.keys_needing_kv_cache() {
            violations.add(key, "needs the KV cache, and `serve.use_cache` is false", REMOVE_ONE);
        }
    }
    if serve.adapters.len() > MAX_ADAPTERS {
        violations.add(
            "serve.adapters",
            &format!("has more than the limit of {MAX_ADAPTERS}"),
            "remove some",
        );
    }
    for name in serve.adapters.keys() {
        if !is_job_name(name) {
            let message = format!("`{}` cannot be an adapter's name", excerpt(name));
            violations.add_message(&format!("serve.adapters.{name}"), message, NAME_RULE);
        }
    }
}

/// Checks `serve.aliases`. The rule is wider than that for a job's name, so that an alias can stand in for the
/// `owner/model:tag` of another server.
pub fn check_aliases(aliases: &[String], violations: &mut Violations) {
    for (index, alias) in aliases.iter().enumerate() {
        if !(1..=200).contains(&alias.len()) || alias.contains(|c: char| c.is_control() || c.is_whitespace())
        {
            let message = format!("`{}` in `serve.aliases` cannot be an alias", excerpt(alias));
            let hint = "an alias has 1 to 200 characters and no spaces";
            violations.add_message(&format!("serve.aliases.{index}"), message, hint);
        }
    }
}
