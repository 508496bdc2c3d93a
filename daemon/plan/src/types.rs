//! The tensors that a spec's `lm_head`, `embedding` and `rules` give a type, in that order.

use std::collections::BTreeMap;

use enginery_compiler::Format;
use enginery_compiler::gguf::{Stack, Types};
use enginery_model::{Problem, Role};
use enginery_spec::excerpt;
use wildmatch::WildMatch;

use crate::Chooser;

/// Each tensor's type, with the key that gave it.
type Given = BTreeMap<String, (Format, String)>;

impl Chooser<'_> {
    pub(super) fn types(&self, stacks: &[Stack], warnings: &mut Vec<String>) -> Result<Types, Vec<Problem>> {
        let mut given = Given::new();
        let mut problems = self.ends(stacks, &mut given);
        for index in 0..self.job.spec.quantization.rules.len() {
            problems.extend(self.rule(index, stacks, &mut given, warnings).err());
        }
        let types = given.into_iter().map(|(name, (format, _))| (name, format));
        if problems.is_empty() { Ok(types.collect()) } else { Err(problems) }
    }

    fn ends(&self, stacks: &[Stack], given: &mut Given) -> Vec<Problem> {
        let (model, asked) = (&self.layout.description, &self.job.spec.quantization);
        let mut problems = Vec::new();
        for (key, weights, role) in
            [("lm_head", asked.lm_head, model.head()), ("embedding", asked.embedding, Role::Embedding)]
        {
            let Some(format) = weights.map(|weights| weights.format()) else { continue };
            let stack = stacks
                .iter()
                .find(|stack| stack.roles == [role] && (key == "embedding" || model.embedding.is_none()));
            let key = &format!("quantization.{key}");
            match stack.map(|stack| given.insert(stack.name.clone(), (format, key.clone()))) {
                None => problems.push(self.problem(key, "has no effect on an embedding model", "remove it")),
                Some(Some((other, _))) if other != format => problems.push(self.problem(
                    key,
                    "differs from `lm_head`, but this model has one tensor for both",
                    "remove one of the two",
                )),
                Some(_) => {}
            }
        }
        problems
    }

    fn rule(
        &self,
        index: usize,
        stacks: &[Stack],
        given: &mut Given,
        warnings: &mut Vec<String>,
    ) -> Result<(), Problem> {
        let (rule, key) = (&self.job.spec.quantization.rules[index], format!("quantization.rules[{index}]"));
        let (pattern, before) = (WildMatch::new(&rule.pattern), given.len());
        let matches = |name: &str| pattern.matches(name) || pattern.matches(module(name));
        let model = &self.layout.description;
        // A tied head has no name of its own in a checkpoint.
        let is_head = |role: Role| role == model.head() && model.embedding.is_none();
        let is_named =
            |role: Role| matches(&self.layout.name(role)) || is_head(role) && rule.pattern == "lm_head";
        let (mut earlier, mut partly) = (None, None);
        for stack in stacks {
            let named = stack.roles.iter().filter(|role| matches(&stack.name) || is_named(**role)).count();
            if named == 0 {
                continue;
            }
            if let Some((_, other)) = given.get(&stack.name) {
                earlier = Some(other.clone());
                continue;
            }
            given.insert(stack.name.clone(), (rule.weights.format(), key.clone()));
            partly = partly.or((named < stack.roles.len()).then_some(&stack.name));
        }
        warnings.extend(partly.map(|tensor| {
            format!("`{key}` matches a part of `{tensor}`, and all of that tensor gets its type")
        }));
        if given.len() > before {
            return Ok(());
        }
        let (cause, hint) = match earlier {
            Some(other) => (
                format!("matches only tensors that have a type already, as from `{other}`"),
                "`lm_head` and `embedding` count first, then the first rule that matches a part of a tensor"
                    .into(),
            ),
            None => ("matches no matrix".into(), self.examples(stacks)),
        };
        Err(self.problem(&key, &format!("(`{}`) {cause}", excerpt(&rule.pattern)), &hint))
    }

    fn examples(&self, stacks: &[Stack]) -> String {
        let first = stacks.iter().filter(|stack| stack.roles[0].layer() == Some(0));
        let names = first.map(|stack| [self.layout.name(stack.roles[0]), stack.name.clone()]);
        let names: Vec<_> =
            names.map(|[own, gguf]| format!("{} or {}", module(&own), module(&gguf))).collect();
        format!(
            "a pattern must match a whole name, with `*` for any text and `?` for one character; the first layer has {}",
            names.join(", ")
        )
    }
}

fn module(name: &str) -> &str {
    name.strip_suffix(".weight").unwrap_or(name)
}
