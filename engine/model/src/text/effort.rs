//! Finds the variables by which a chat template turns reasoning on and off, and sets its effort.

use serde_json::{Map, Value, json};

use super::probe::question;
use super::{Chat, Template};

/// The efforts that clients name, from the lowest to the highest.
const EFFORTS: [&str; 6] = ["minimal", "low", "medium", "high", "xhigh", "max"];
/// A template that only prints the effort knows these.
const COMMON_EFFORTS: [&str; 3] = ["low", "medium", "high"];
/// The efforts by which some templates turn reasoning off.
const NO_EFFORTS: [&str; 2] = ["none", "no_think"];
const USUAL_SWITCH: &str = "enable_thinking";
const USUAL_EFFORT_VARIABLE: &str = "reasoning_effort";

#[derive(Debug, Clone)]
pub struct ReasoningControls {
    switches: Vec<Switch>,
    effort_variable: &'static str,
    /// The efforts that the template takes.
    efforts: Vec<&'static str>,
    no_effort: Option<&'static str>,
}

#[derive(Debug, Clone)]
struct Switch {
    variable: &'static str,
    on: Value,
    off: Value,
}

impl Switch {
    fn boolean(variable: &'static str) -> Self {
        Self { variable, on: true.into(), off: false.into() }
    }
}

impl Default for ReasoningControls {
    fn default() -> Self {
        Self {
            switches: vec![Switch::boolean(USUAL_SWITCH)],
            effort_variable: USUAL_EFFORT_VARIABLE,
            efforts: COMMON_EFFORTS.into(),
            no_effort: None,
        }
    }
}

impl ReasoningControls {
    pub(super) fn probe(template: &Template) -> Self {
        let mut controls = Self::default();
        let modes = Switch { variable: "thinking_mode", on: "enabled".into(), off: "disabled".into() };
        for switch in [Switch::boolean("thinking"), modes] {
            let on = template.prompt_with(switch.variable, &switch.on);
            let off = template.prompt_with(switch.variable, &switch.off);
            if on.is_some() && off.is_some() && on != off {
                controls.switches.push(switch);
            }
        }

        let variables = [USUAL_EFFORT_VARIABLE, "thinking_effort"];
        let Some(variable) = variables.into_iter().find(|variable| template.source.contains(variable)) else {
            return controls;
        };
        controls.effort_variable = variable;
        let takes = |effort: &&str| {
            let is_quoted =
                ["'", "\""].iter().any(|quote| template.source.contains(&[*quote, effort, quote].concat()));
            (is_quoted || COMMON_EFFORTS.contains(effort))
                && template.prompt_with(variable, &json!(effort)).is_some()
        };
        controls.efforts = EFFORTS.into_iter().filter(takes).collect();
        controls.no_effort = NO_EFFORTS.into_iter().find(takes);
        controls
    }

    /// The template's variables for a request. `effort` is one of the names that clients use.
    pub fn variables(&self, is_enabled: Option<bool>, effort: Option<&str>) -> Map<String, Value> {
        let mut variables = Map::new();
        if let Some(is_enabled) = is_enabled {
            for Switch { variable, on, off } in &self.switches {
                variables.insert(variable.to_string(), if is_enabled { on.clone() } else { off.clone() });
            }
        }
        let effort = match (is_enabled, effort) {
            (Some(false), _) if self.no_effort.is_some() => self.no_effort,
            (_, Some(effort)) => self.nearest_effort(effort),
            // Such a template may not reason by default.
            (Some(true), None) if self.no_effort == Some("no_think") => self.nearest_effort("high"),
            (_, None) => None,
        };
        if let Some(effort) = effort {
            variables.insert(self.effort_variable.into(), effort.into());
        }
        variables
    }

    fn nearest_effort(&self, wanted: &str) -> Option<&'static str> {
        let rank = |effort: &str| EFFORTS.iter().position(|known| *known == effort).unwrap_or(0);
        self.efforts.iter().copied().min_by_key(|effort| rank(effort).abs_diff(rank(wanted)))
    }
}

impl Template {
    /// The prompt for one question, with a variable set.
    pub fn prompt_with(&self, variable: &str, value: &Value) -> Option<String> {
        let variables = Map::from_iter([(variable.to_owned(), value.clone())]);
        self.render_probe(Chat {
            messages: json!([question()]),
            generation_prompt: true,
            variables,
            ..Chat::default()
        })
    }
}
