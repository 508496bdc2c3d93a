//! Reads how activations and the KV cache are rounded, from `quantization_config` and the tensors of scales.

use std::collections::{BTreeMap, HashSet};

use fancy_regex::Regex;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::Flaw;
use crate::family::Locate;
use crate::header::Table;
use crate::quantizer::{Levels, Quantizer, Quantizers, Scaling, Site, StaticScales};
use crate::{Description, Part, Role};

const INPUTS: &str = "input_activations";
const OUTPUTS: &str = "output_activations";
const CACHE: &str = "kv_cache_scheme";
/// The `activation_scale_ub` of `fbgemm_fp8`, where the config has none.
const DEFAULT_BOUND: f64 = 1200.0;

pub struct Reader<'a> {
    pub model: &'a Description,
    pub locate: Locate,
    pub method: &'a str,
    pub config: &'a Value,
    pub table: &'a Table,
    /// The modules whose weights are quantized.
    pub packed: HashSet<&'a str>,
}

/// An entry of `targets` or `ignore`.
enum Target<'a> {
    Pattern(Regex),
    /// Of a module or of a class.
    Name(&'a str),
}

impl<'a> Target<'a> {
    fn new(text: &'a str) -> Result<Self, Flaw> {
        let Some(pattern) = text.strip_prefix("re:") else { return Ok(Self::Name(text)) };
        Regex::new(&format!("^(?:{pattern})")).map(Self::Pattern).map_err(|_| unreadable_target(text))
    }

    fn matches(&self, module: &str) -> Result<bool, Flaw> {
        match self {
            Self::Pattern(regex) => regex.is_match(module).map_err(|_| unreadable_target(regex.as_str())),
            // A model with a vision tower has a prefix before the usual names.
            Self::Name(name) => Ok(*name == "Linear" || format!(".{name}").ends_with(&format!(".{module}"))),
        }
    }
}

impl Reader<'_> {
    pub fn read(&self) -> Result<Quantizers, Flaw> {
        match self.method {
            "compressed-tensors" => self.compressed_tensors(),
            "awq" | "gptq" => Ok(Quantizers::new()),
            _ => self.fp8(),
        }
    }

    fn compressed_tensors(&self) -> Result<Quantizers, Flaw> {
        let mut found = Quantizers::new();
        let cache = &self.config[CACHE];
        if cache.is_object() {
            for (site, names) in self.caches() {
                let name = self.first_stored(&names).unwrap_or(&names[0]);
                found.insert(site, self.quantizer(site, CACHE, cache, name)?);
            }
        }
        let groups = self.groups()?;
        let ignored = strings(&self.config["ignore"]).map(Target::new).collect::<Result<Vec<_>, _>>()?;
        for (role, module) in self.matrices() {
            let Some(group) = self.group_of(&module, &groups, &ignored)? else { continue };
            let sites = [(Site::Input(role), INPUTS, "input"), (Site::Output(role), OUTPUTS, "output")];
            // The first versions also described the cache as the outputs of these two.
            let fills_cache = cache.is_object() && matches!(role.part(), Some(Part::Key | Part::Value));
            for (site, key, prefix) in sites {
                let name = format!("{module}.{prefix}_scale");
                let is_cache = key == OUTPUTS && fills_cache && !self.table.contains_key(&name);
                if group[key].is_object() && !is_cache {
                    found.insert(site, self.quantizer(site, key, &group[key], &name)?);
                }
            }
        }
        Ok(found)
    }

    /// On a CPU, `transformers` rounds no activations for these methods. What their kernels clip on a GPU still counts.
    fn fp8(&self) -> Result<Quantizers, Flaw> {
        let mut found = Quantizers::new();
        if self.packed.is_empty() {
            return Ok(found);
        }
        let arguments = json!({ "type": "float" });
        for (site, names) in self.caches() {
            if let Some(name) = self.first_stored(&names) {
                found.insert(site, self.quantizer(site, CACHE, &arguments, name)?);
            }
        }
        for (role, module) in self.matrices().filter(|(_, module)| self.packed.contains(module.as_str())) {
            let site = Site::Input(role);
            let names = ["input_scale", "act_scale"].map(|field| format!("{module}.{field}"));
            if let Some(name) = self.first_stored(&names) {
                found.insert(site, self.quantizer(site, INPUTS, &arguments, name)?);
            } else if self.method == "fbgemm_fp8" {
                let key = "activation_scale_ub";
                let bound = Some(self.config[key].as_f64().unwrap_or(DEFAULT_BOUND) as f32);
                let scaling = Scaling::Dynamic { group: Some(self.width(site)), symmetric: true, bound };
                found.insert(site, Quantizer { name: key.into(), levels: Levels::Fp8, scaling });
            }
        }
        Ok(found)
    }

    /// Each target with its group, in the order in which compressed-tensors tries them: names, patterns, the class.
    fn groups(&self) -> Result<Vec<(Target<'_>, &Value)>, Flaw> {
        let mut sorted = BTreeMap::new();
        for group in self.config["config_groups"].as_object().into_iter().flat_map(|all| all.values()) {
            for target in strings(&group["targets"]) {
                let is_attention =
                    target.contains("Attention") || target.trim_end_matches('$').ends_with("attn");
                if is_attention && group[INPUTS].is_object() {
                    return Err(Flaw::Unreadable(format!("`{INPUTS}` for the attention `{target:.100}`")));
                }
                sorted.insert((target == "Linear", target.starts_with("re:"), target), group);
            }
        }
        sorted.into_iter().map(|((.., target), group)| Ok((Target::new(target)?, group))).collect()
    }

    fn group_of<'v>(
        &self,
        module: &str,
        groups: &[(Target, &'v Value)],
        ignored: &[Target],
    ) -> Result<Option<&'v Value>, Flaw> {
        let is_packed = self.packed.contains(module);
        for target in ignored {
            if !is_packed && target.matches(module)? {
                return Ok(None);
            }
        }
        for (target, group) in groups {
            if target.matches(module)? {
                // Weights that are stored as floats show that the tool left the module out, under whichever name.
                let is_left_out = group["weights"].is_object() && !is_packed;
                return Ok(if is_left_out { None } else { Some(group) });
            }
        }
        Ok(None)
    }

    /// Each with the name of its module.
    fn matrices(&self) -> impl Iterator<Item = (Role, String)> {
        let is_matrix = |role: &Role| match role {
            Role::Weight { .. } => !role.is_norm(),
            _ => matches!(role, Role::Head | Role::Expert { .. }),
        };
        self.model.roles().filter(is_matrix).map(|role| (role, self.module(role)))
    }

    fn module(&self, role: Role) -> String {
        super::standard::module(&(self.locate)(self.model, role)).into()
    }

    /// Each layer's keys and values, with the names that tools have given to their scale.
    fn caches(&self) -> Vec<(Site, [String; 4])> {
        let mut all = Vec::new();
        let layers = if self.model.embedding.is_some() { 0 } else { self.model.layers };
        for layer in 0..layers {
            for (part, field) in [(Part::Key, "k_scale"), (Part::Value, "v_scale")] {
                let projection = self.module(Role::Weight { layer, part });
                let attention = projection.rsplit_once('.').map_or("", |(parent, _)| parent);
                let names = [
                    format!("{attention}.{field}"),
                    format!("{attention}.kv_scale"),
                    format!("{projection}.{field}"),
                    format!("{projection}.output_scale"),
                ];
                all.push((Site::Cache { layer, part }, names));
            }
        }
        all
    }

    fn first_stored<'n>(&self, names: &'n [String]) -> Option<&'n String> {
        names.iter().find(|name| self.table.contains_key(*name))
    }

    /// The last dimension of what `transformers` has at this site.
    fn width(&self, site: Site) -> usize {
        match site {
            Site::Input(role) => self.model.shape(role).1,
            Site::Output(role) => self.model.shape(role).0,
            Site::Cache { .. } => self.model.head_size,
        }
    }

    /// `arguments` are those under `key`, and `name` is that of the scales if they are static.
    fn quantizer(&self, site: Site, key: &str, arguments: &Value, name: &str) -> Result<Quantizer, Flaw> {
        let refusal = |what: String| Flaw::Unreadable(format!("`{key}` with {what:.100}"));
        let kind = arguments["type"].as_str().unwrap_or("int").to_lowercase();
        let symmetric = arguments["symmetric"] != false;
        let levels = match (kind.as_str(), arguments["num_bits"].as_u64().unwrap_or(8)) {
            ("int", bits @ 2..=16) => Levels::Integers { bits: bits as u32 },
            ("float", 8) if symmetric => Levels::Fp8,
            ("float", 8) => return Err(refusal("zero points for floats".into())),
            (_, bits) => return Err(refusal(format!("the type `{kind}{bits}`"))),
        };
        if arguments["scale_dtype"].as_str().is_some_and(|dtype| dtype.contains('8')) {
            return Err(refusal("a `scale_dtype` of eight bits".into()));
        }
        let size = arguments["group_size"].as_u64().map(|size| size as usize);
        let inferred = if size.is_some() { "group" } else { "tensor" };
        let strategy = arguments["strategy"].as_str().unwrap_or(inferred).to_lowercase();
        let is_dynamic = arguments["dynamic"] == true || arguments["dynamic"] == "local";
        if is_dynamic {
            let group = match (strategy.as_str(), size) {
                ("tensor", _) => None,
                ("token", _) => Some(self.width(site)),
                ("group", Some(size)) if self.width(site).is_multiple_of(size) => Some(size),
                _ => return Err(refusal(format!("dynamic scales by the strategy `{strategy}`"))),
            };
            let scaling = Scaling::Dynamic { group, symmetric, bound: None };
            return Ok(Quantizer { name: key.into(), levels, scaling });
        }
        let count = match (strategy.as_str(), site) {
            ("tensor", _) => 1,
            ("attn_head", Site::Cache { .. }) => self.model.kv_heads,
            _ => return Err(refusal(format!("static scales by the strategy `{strategy}`"))),
        };
        let scaling = Scaling::Static(self.static_scales(key, name, count, symmetric)?);
        Ok(Quantizer { name: name.into(), levels, scaling })
    }

    fn static_scales(
        &self,
        key: &str,
        name: &str,
        count: usize,
        symmetric: bool,
    ) -> Result<StaticScales, Flaw> {
        let stored = |name: &str| match self.table.get(name) {
            None => Err(Flaw::Missing(format!("`{name}`, which `{key}` calls for"))),
            Some(stored) if stored.count() != count => Err(Flaw::shape(name, &stored.shape, &[count])),
            Some(stored) if stored.is_float() || stored.dtype == Dtype::I8 => Ok(stored.clone()),
            Some(stored) => Err(Flaw::Unreadable(format!("`{name}` is {:?}", stored.dtype))),
        };
        let zero_points = format!("{}zero_point", name.trim_end_matches("scale"));
        Ok(StaticScales {
            scales: stored(name)?,
            zero_points: if symmetric { None } else { Some(stored(&zero_points)?) },
        })
    }
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn unreadable_target(text: &str) -> Flaw {
    Flaw::Unreadable(format!("the pattern `{text:.100}` in `quantization_config`"))
}
