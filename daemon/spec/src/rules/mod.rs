//! The rules that a spec must meet beyond its schema. Most refuse a key that would have no effect.

mod model;
mod quantization;
mod runtimes;
mod serve;
mod validate;
mod violations;

use std::ops::RangeInclusive;
use std::time::Duration;

use enginery_base::clock;
use enginery_base::engine_files::is_engine_file_name;

use self::violations::{HUB_ID_HINT, REMOVE_ONE, Violations};
use crate::keys::Spec;
use crate::keys::publish::Publish;
use crate::labels::{LABEL_RULE, Labels, is_label_text};
use crate::location::{LineProblem, excerpt};
use crate::names::{is_hub_id, is_job_name};
use crate::yaml::YamlNode;

const MAX_LABELS: usize = 64;
const VALID_INTERVALS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(366 * 86_400);

/// Returns a problem for each rule that the spec breaks. `root` is the spec's tree, which has the lines.
pub fn check_rules(spec: &Spec, root: &YamlNode) -> Vec<LineProblem> {
    let mut violations = Violations::new(root);
    model::check(spec, &mut violations);
    check_intervals(spec, &mut violations);
    check_labels(&spec.labels, &mut violations);
    runtimes::check(spec, &mut violations);
    quantization::check(spec, &mut violations);
    if let Some(publish) = &spec.publish {
        check_publish(publish, &mut violations);
    }
    serve::check(spec, &mut violations);
    validate::check(&spec.validate, &mut violations);
    if let Some(serve) = &spec.serve {
        serve::check_aliases(&serve.aliases, &mut violations);
    }
    violations.problems
}

fn check_intervals(spec: &Spec, violations: &mut Violations) {
    if let Some(interval) = &spec.model.follow {
        check_interval("model.follow", interval, violations);
    }
    if let Some(serve) = &spec.serve
        && let Some(interval) = &serve.idle_unload
    {
        check_interval("serve.idle_unload", interval, violations);
        if serve.pinned {
            violations.add("serve.idle_unload", "has no effect on a job that is `pinned`", REMOVE_ONE);
        }
    }
}

fn check_interval(key: &str, text: &str, violations: &mut Violations) {
    if !clock::parse_duration(text).is_ok_and(|interval| VALID_INTERVALS.contains(&interval)) {
        violations.add_wrong_form(key, "a time from a second to a year", text, "write it as 30s, 10m or 6h");
    }
}

fn check_labels(labels: &Labels, violations: &mut Violations) {
    if labels.len() > MAX_LABELS {
        violations.add("labels", &format!("has more than the limit of {MAX_LABELS}"), "remove some");
    }
    let first_invalid = labels.iter().find(|(name, value)| !is_label_text(name) || !is_label_text(value));
    if let Some((name, _)) = first_invalid {
        violations.add_message(
            "labels",
            format!("`labels.{}` cannot be selected", excerpt(name)),
            LABEL_RULE,
        );
    }
}

fn check_publish(publish: &Publish, violations: &mut Violations) {
    if !is_hub_id(&publish.hub) || !publish.hub.contains('/') {
        violations.add_invalid_value("publish.hub", &publish.hub, HUB_ID_HINT);
    }
    if let Some(path) = &publish.path
        && !is_engine_file_name(path)
    {
        violations.add_invalid_value("publish.path", path, "write a plain folder's name, such as `q4`");
    }
    if let Some(license) = &publish.license
        && !is_job_name(license)
    {
        violations.add_invalid_value("publish.license", license, "write it as the Hub does, such as `mit`");
    }
}
