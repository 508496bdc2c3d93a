//! Reads how a checkpoint quantizes activations and the KV cache, from its `quantization_config` and its scales.

use std::collections::{BTreeMap, HashSet};

use fancy_regex::Regex;
use safetensors::Dtype;
use serde_json::{Value, json};

use super::TensorError;
use super::quantization_config::QuantizationConfig;
use crate::family::Locate;
use crate::quantizer::{ActivationPoint, Levels, Quantizer, Quantizers, Scaling, StaticScales};
use crate::tensor::{BLOCK, GlobalScale, NVFP4_BLOCK, StoredTensor, TensorTable};
use crate::{Description, Part, Role, TensorKind};

const INPUTS: &str = "input_activations";
const OUTPUTS: &str = "output_activations";
const CACHE: &str = "kv_cache_scheme";
/// The `activation_scale_ub` of `fbgemm_fp8`, where the config has none.
const DEFAULT_SCALE_BOUND: f64 = 1200.0;

/// What is needed to work out a checkpoint's activation quantizers, once its weights have been taken.
pub struct QuantizerReader<'a> {
    pub model: &'a Description,
    pub locate: Locate,
    pub config: &'a QuantizationConfig,
    pub table: &'a TensorTable,
    /// The modules whose weights are quantized.
    pub quantized_modules: HashSet<&'a str>,
    /// Those of them that are NVFP4.
    pub nvfp4_modules: &'a HashSet<String>,
}

/// An entry of `targets` or `ignore`.
enum Target<'a> {
    Pattern(Regex),
    /// The name of a module or of a class.
    Name(&'a str),
}

impl<'a> Target<'a> {
    fn new(text: &'a str) -> Result<Self, TensorError> {
        let Some(pattern) = text.strip_prefix("re:") else { return Ok(Self::Name(text)) };
        Regex::new(&format!("^(?:{pattern})")).map(Self::Pattern).map_err(|_| unreadable_target(text))
    }

    fn matches(&self, module: &str) -> Result<bool, TensorError> {
        match self {
            Self::Pattern(regex) => regex.is_match(module).map_err(|_| unreadable_target(regex.as_str())),
            // A model with a vision tower has a prefix before the canonical names.
            Self::Name(name) => Ok(*name == "Linear" || format!(".{name}").ends_with(&format!(".{module}"))),
        }
    }
}

impl QuantizerReader<'_> {
    pub fn read(&self) -> Result<Quantizers, TensorError> {
        match self.config.method.as_str() {
            "compressed-tensors" => self.read_compressed_tensors(),
            "awq" | "gptq" | "mxfp4" => Ok(Quantizers::new()),
            _ => self.read_fp8(),
        }
    }

    fn read_compressed_tensors(&self) -> Result<Quantizers, TensorError> {
        let mut quantizers = Quantizers::new();
        let cache_arguments = &self.config.values[CACHE];
        if cache_arguments.is_object() {
            for (point, scale_names) in self.cache_points() {
                let name = self.first_stored(&scale_names).unwrap_or(&scale_names[0]);
                quantizers.insert(point, self.quantizer(point, CACHE, cache_arguments, name)?);
            }
        }
        let schemes = self.targeted_schemes()?;
        let ignored =
            strings(&self.config.values["ignore"]).map(Target::new).collect::<Result<Vec<_>, _>>()?;
        for (role, module) in self.matrices() {
            let Some(scheme) = self.scheme_for(&module, &schemes, &ignored)? else { continue };
            if scheme[INPUTS].is_object() {
                let point = ActivationPoint::Input(role);
                let name = format!("{module}.input_scale");
                quantizers.insert(point, self.quantizer(point, INPUTS, &scheme[INPUTS], &name)?);
            }
            let name = format!("{module}.output_scale");
            // The first versions of the format also described the KV cache as the outputs of these two projections.
            let describes_cache = cache_arguments.is_object()
                && matches!(role.part(), Some(Part::Key | Part::Value))
                && !self.table.contains_key(&name);
            if scheme[OUTPUTS].is_object() && !describes_cache {
                let point = ActivationPoint::Output(role);
                quantizers.insert(point, self.quantizer(point, OUTPUTS, &scheme[OUTPUTS], &name)?);
            }
        }
        Ok(quantizers)
    }

    /// Reads the FP8 methods and ModelOpt's. On a CPU, `transformers` quantizes no activations for them, but their GPU
    /// kernels clip activations, so the quantizers are read all the same.
    fn read_fp8(&self) -> Result<Quantizers, TensorError> {
        let mut quantizers = Quantizers::new();
        if self.quantized_modules.is_empty() {
            return Ok(quantizers);
        }
        let arguments = json!({ "type": "float" });
        let cache_scheme = &self.config.values[CACHE];
        if cache_scheme["num_bits"] == 4 || cache_scheme.as_str().is_some_and(|name| name.contains("FP4")) {
            return Err(unsupported(CACHE, "four bits"));
        }
        for (point, names) in self.cache_points() {
            if let Some(name) = self.first_stored(&names) {
                quantizers.insert(point, self.quantizer(point, CACHE, &arguments, name)?);
            }
        }
        for (role, module) in
            self.matrices().filter(|(_, module)| self.quantized_modules.contains(module.as_str()))
        {
            let point = ActivationPoint::Input(role);
            let names =
                ["input_scale", "act_scale", "activation_scale"].map(|field| format!("{module}.{field}"));
            if let Some(name) = self.first_stored(&names) {
                let quantizer = if self.nvfp4_modules.contains(&module) {
                    let scaling = Scaling::Nvfp4(GlobalScale::Factor(self.static_tensor(INPUTS, name, 1)?));
                    Quantizer { name: name.clone(), levels: Levels::Fp4, scaling }
                } else {
                    self.quantizer(point, INPUTS, &arguments, name)?
                };
                quantizers.insert(point, quantizer);
            } else if self.config.method == "fbgemm_fp8" {
                let key = "activation_scale_ub";
                let bound = Some(self.config.values[key].as_f64().unwrap_or(DEFAULT_SCALE_BOUND) as f32);
                let scaling = Scaling::Dynamic { group: Some(self.width_at(point)), symmetric: true, bound };
                quantizers.insert(point, Quantizer { name: key.into(), levels: Levels::Fp8, scaling });
            }
        }
        Ok(quantizers)
    }

    /// Each target with its scheme, in the order in which compressed-tensors tries them: names, patterns, the class.
    fn targeted_schemes(&self) -> Result<Vec<(Target<'_>, &Value)>, TensorError> {
        let mut by_priority = BTreeMap::new();
        for scheme in self.config.schemes() {
            for target in strings(&scheme["targets"]) {
                let is_attention =
                    target.contains("Attention") || target.trim_end_matches('$').ends_with("attn");
                if is_attention && scheme[INPUTS].is_object() {
                    return Err(TensorError::Unreadable(format!(
                        "`{INPUTS}` for the attention `{target:.100}`"
                    )));
                }
                let is_class = target == "Linear";
                let is_pattern = target.starts_with("re:");
                by_priority.insert((is_class, is_pattern, target), scheme);
            }
        }
        by_priority.into_iter().map(|((.., target), scheme)| Ok((Target::new(target)?, scheme))).collect()
    }

    /// The scheme that applies to a module, unless the module was left out of the quantization.
    fn scheme_for<'v>(
        &self,
        module: &str,
        schemes: &[(Target, &'v Value)],
        ignored: &[Target],
    ) -> Result<Option<&'v Value>, TensorError> {
        let is_quantized = self.quantized_modules.contains(module);
        for target in ignored {
            if !is_quantized && target.matches(module)? {
                return Ok(None);
            }
        }
        for (target, scheme) in schemes {
            if target.matches(module)? {
                // Weights that are stored as floats show that the tool left the module out, even if `ignore` does not
                // list it under this name.
                let is_left_out = scheme["weights"].is_object() && !is_quantized;
                return Ok(if is_left_out { None } else { Some(scheme) });
            }
        }
        Ok(None)
    }

    /// The role and the module's name of every linear layer.
    fn matrices(&self) -> impl Iterator<Item = (Role, String)> {
        let is_matrix = |role: &Role| match role {
            Role::Weight { .. } => matches!(role.kind(), TensorKind::Matrix | TensorKind::FloatMatrix),
            _ => matches!(role, Role::Head | Role::Expert { .. }),
        };
        self.model.roles().filter(is_matrix).map(|role| (role, self.module(role)))
    }

    fn module(&self, role: Role) -> String {
        (self.locate)(self.model, role).module().into()
    }

    /// The point where each layer's keys and values enter the KV cache, with the names that tools give to its
    /// scale.
    fn cache_points(&self) -> Vec<(ActivationPoint, [String; 4])> {
        let mut points = Vec::new();
        let layers = if self.model.embedding.is_some() { 0 } else { self.model.layers.len() };
        for layer in 0..layers {
            for (part, field) in [(Part::Key, "k_scale"), (Part::Value, "v_scale")] {
                let role = Role::Weight { layer, part };
                if self.model.tensor_spec(role).is_none() {
                    continue;
                }
                let projection = self.module(role);
                let attention = projection.rsplit_once('.').map_or("", |(parent, _)| parent);
                let names = [
                    format!("{attention}.{field}"),
                    format!("{attention}.kv_scale"),
                    format!("{projection}.{field}"),
                    format!("{projection}.output_scale"),
                ];
                points.push((ActivationPoint::Cache { layer, part }, names));
            }
        }
        points
    }

    /// The first of these names under which the checkpoint has a tensor.
    fn first_stored<'n>(&self, names: &'n [String]) -> Option<&'n String> {
        names.iter().find(|name| self.table.contains_key(*name))
    }

    /// The last dimension of the activations that `transformers` has at this point.
    fn width_at(&self, point: ActivationPoint) -> usize {
        match point {
            ActivationPoint::Input(role) => self.model.shape(role).columns,
            ActivationPoint::Output(role) => self.model.shape(role).rows,
            ActivationPoint::Cache { .. } => self.model.attention().head_size,
        }
    }

    /// Builds a quantizer from the `arguments` under the config's `key`. Static scales are in the tensor `scales_name`.
    fn quantizer(
        &self,
        point: ActivationPoint,
        key: &str,
        arguments: &Value,
        scales_name: &str,
    ) -> Result<Quantizer, TensorError> {
        if let Some(quantizer) = self.fp4_quantizer(point, key, arguments, scales_name)? {
            return Ok(quantizer);
        }
        let levels = parse_levels(key, arguments)?;
        let symmetric = arguments["symmetric"] != false;
        let group_size = arguments["group_size"].as_u64().map(|size| size as usize);
        let default_strategy = if group_size.is_some() { "group" } else { "tensor" };
        let strategy = arguments["strategy"].as_str().unwrap_or(default_strategy).to_lowercase();

        if arguments["dynamic"] == true || arguments["dynamic"] == "local" {
            let group = match (strategy.as_str(), group_size) {
                ("tensor", _) => None,
                ("token", _) => Some(self.width_at(point)),
                ("group", Some(size)) if self.width_at(point).is_multiple_of(size) => Some(size),
                _ => return Err(unsupported(key, &format!("dynamic scales by the strategy `{strategy}`"))),
            };
            let scaling = Scaling::Dynamic { group, symmetric, bound: None };
            return Ok(Quantizer { name: key.into(), levels, scaling });
        }
        let scale_count = match (strategy.as_str(), point) {
            ("tensor", _) => 1,
            ("attn_head", ActivationPoint::Cache { .. }) => self.model.attention().kv_heads,
            _ => return Err(unsupported(key, &format!("static scales by the strategy `{strategy}`"))),
        };
        let scales = self.static_tensor(key, scales_name, scale_count)?;
        let zero_points_name = format!("{}zero_point", scales_name.trim_end_matches("scale"));
        let zero_points =
            if symmetric { None } else { Some(self.static_tensor(key, &zero_points_name, scale_count)?) };
        let scaling = Scaling::Static(StaticScales { scales, zero_points, input_factors: Vec::new() });
        Ok(Quantizer { name: scales_name.into(), levels, scaling })
    }

    /// Like [`Self::quantizer`], if the `arguments` are those by which compressed-tensors means NVFP4 or MXFP4.
    fn fp4_quantizer(
        &self,
        point: ActivationPoint,
        key: &str,
        arguments: &Value,
        scales_name: &str,
    ) -> Result<Option<Quantizer>, TensorError> {
        if arguments["type"] != "float" || arguments["num_bits"] != 4 || arguments["symmetric"] == false {
            return Ok(None);
        }
        let has_blocks_of =
            |size: usize| arguments["group_size"] == size && self.width_at(point).is_multiple_of(size);
        let levels = Levels::Fp4;
        if has_blocks_of(NVFP4_BLOCK) && arguments["dynamic"] == "local" {
            let name = format!("{}global_scale", scales_name.trim_end_matches("scale"));
            let scaling = Scaling::Nvfp4(GlobalScale::Divisor(self.static_tensor(key, &name, 1)?));
            return Ok(Some(Quantizer { name, levels, scaling }));
        }
        if has_blocks_of(BLOCK) && arguments["dynamic"] == true {
            return Ok(Some(Quantizer { name: key.into(), levels, scaling: Scaling::Mxfp4 }));
        }
        Ok(None)
    }

    /// Finds the `count` scales or zero points that the config's `key` calls for.
    fn static_tensor(&self, key: &str, name: &str, count: usize) -> Result<StoredTensor, TensorError> {
        match self.table.get(name) {
            None => Err(TensorError::Missing(format!("`{name}`, which `{key}` calls for"))),
            Some(stored) if stored.count() != count => {
                Err(TensorError::wrong_shape(name, &stored.shape, &[count]))
            }
            Some(stored) if stored.is_float() || stored.dtype == Dtype::I8 => Ok(stored.clone()),
            Some(stored) => Err(TensorError::wrong_dtype(name, stored)),
        }
    }
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

fn unreadable_target(text: &str) -> TensorError {
    TensorError::Unreadable(format!("the pattern `{text:.100}` in `quantization_config`"))
}

/// The number format that the `arguments` under the config's `key` name.
fn parse_levels(key: &str, arguments: &Value) -> Result<Levels, TensorError> {
    let number_type = arguments["type"].as_str().unwrap_or("int").to_lowercase();
    let levels = match (number_type.as_str(), arguments["num_bits"].as_u64().unwrap_or(8)) {
        ("int", bits @ 2..=16) => Levels::Integers { bits: bits as u32 },
        ("float", 8) if arguments["symmetric"] == false => {
            return Err(unsupported(key, "zero points for floats"));
        }
        ("float", 8) => Levels::Fp8,
        (_, bits) => return Err(unsupported(key, &format!("the type `{number_type}{bits}`"))),
    };
    if arguments["scale_dtype"].as_str().is_some_and(|dtype| dtype.contains('8')) {
        return Err(unsupported(key, "a `scale_dtype` of eight bits"));
    }
    Ok(levels)
}

fn unsupported(key: &str, feature: &str) -> TensorError {
    TensorError::Unreadable(format!("`{key}` with {feature:.100}"))
}
