//! AWQ, GPTQ, compressed-tensors and FP8. A module's tensors tell its form; the config adds what they cannot.

use std::sync::Arc;

use safetensors::Dtype;
use serde_json::Value;

use super::{Flaw, float, unsupported};
use crate::config::is_set;
use crate::files::{CONFIG, QUANTIZE_CONFIGS};
use crate::header::Table;
use crate::tensor::{AcrossRows, AlongRows, Groups, Scaled, Shared, Stored};
use crate::{Files, Problem, Result};

/// For each output of a word, its field.
const AWQ_ORDER: [u32; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
const PLAIN_ORDER: [u32; 8] = [0, 1, 2, 3, 4, 5, 6, 7];
/// Keys that change the layout or the meaning of the stored weights.
const UNSUPPORTED: [&str; 5] =
    ["transform_config", "rotation", "is_marlin_format", "adapter", "moe_sparsity_config"];

#[derive(Default)]
pub struct Quantization {
    pub config: Value,
    pub method: String,
}

/// The tensors of one module.
struct Module<'a> {
    table: &'a mut Table,
    name: &'a str,
    rows: usize,
    columns: usize,
}

impl Quantization {
    pub fn load(files: &Files) -> Result<Self> {
        let own = Value::from(files.object(CONFIG)?);
        let places = [
            &own["quantization_config"],
            &own["text_config"]["quantization_config"],
            &own["compression_config"],
        ];
        let mut config = places.into_iter().find(|config| is_set(config)).cloned().unwrap_or_default();
        let mut method = config["quant_method"].as_str().unwrap_or_default().to_lowercase();
        // The first AWQ and GPTQ tools wrote a file of their own.
        for (name, tool) in QUANTIZE_CONFIGS.into_iter().zip(["gptq", "awq"]) {
            if method.is_empty() && files.0.contains_key(name) {
                config = files.object(name)?.into();
                method = config["quant_method"].as_str().unwrap_or(tool).to_lowercase();
            }
        }
        let found = Self { config, method };
        found.check()?;
        Ok(found)
    }

    fn schemes(&self) -> impl Iterator<Item = &Value> {
        self.config["config_groups"].as_object().into_iter().flat_map(|groups| groups.values())
    }

    /// The first of these keys that the config has, in lower case.
    fn word(&self, keys: &[&str]) -> Option<String> {
        keys.iter().find_map(|key| self.config[key].as_str()).map(str::to_lowercase)
    }

    fn check(&self) -> Result<(), Problem> {
        let only = |what: &str, found: Option<String>, known: &[&str]| match found {
            Some(found) if !known.contains(&found.as_str()) => {
                Err(unsupported(format!("the {what} `{found:.100}` is not read")))
            }
            _ => Ok(()),
        };
        if let Some(key) = UNSUPPORTED.into_iter().find(|key| is_set(&self.config[key])) {
            return Err(unsupported(format!("`{key}` cannot be applied")));
        }
        // Older versions of transformers wrote these two without a `quant_method`.
        if is_set(&self.config["load_in_4bit"]) || is_set(&self.config["load_in_8bit"]) {
            return Err(unsupported("the method `bitsandbytes` is not read"));
        }
        let bits = self.config.get("bits").or(self.config.get("w_bit")).map(Value::to_string);
        match self.method.as_str() {
            "" if self.config.is_null() => Ok(()),
            "awq" if self.word(&["backend"]).as_deref() == Some("llm-awq") => {
                Err(unsupported("the `backend` llm-awq packs in a way that is not read"))
            }
            "awq" => only("number of bits", bits, &["4"]).and(only(
                "AWQ version",
                self.word(&["version", "format"]),
                &["gemm"],
            )),
            "gptq" => only("number of bits", bits, &["4", "8"]).and(only(
                "GPTQ format",
                self.word(&["checkpoint_format", "format"]),
                &["gptq", "gptq_v2"],
            )),
            "compressed-tensors" => {
                let formats = [
                    "pack-quantized",
                    "int-quantized",
                    "float-quantized",
                    "naive-quantized",
                    "mixed-precision",
                    "dense",
                ];
                let format_of = |config: &Value| config["format"].as_str().map(str::to_lowercase);
                only("format", format_of(&self.config), &formats)?;
                only(
                    "`sparsity_config` with the format",
                    format_of(&self.config["sparsity_config"]),
                    &["dense"],
                )?;
                self.schemes().filter(|scheme| scheme["weights"].is_object()).try_for_each(|scheme| {
                    let weights = &scheme["weights"];
                    let kind =
                        format!("{}{}", weights["type"].as_str().unwrap_or("int"), weights["num_bits"]);
                    only("type", Some(kind), &["int4", "int8", "float8"])?;
                    only("format", format_of(scheme), &formats)?;
                    match ["dynamic", "sub_block_structure"].into_iter().find(|key| is_set(&weights[key])) {
                        Some(key) => Err(unsupported(format!("`{key}` cannot be applied to weights"))),
                        None => Ok(()),
                    }
                })
            }
            "fp8" | "fbgemm_fp8" => Ok(()),
            "modelopt" => only("algorithm", self.word(&["quant_algo"]), &["fp8"]),
            other => Err(unsupported(format!("the method `{other:.100}` is not read"))),
        }
    }

    /// `None` for a module that is not quantized.
    pub fn take(
        &self,
        table: &mut Table,
        name: &str,
        (rows, columns): (usize, usize),
    ) -> Option<Result<Scaled, Flaw>> {
        let mut module = Module { table, name, rows, columns };
        if let Some(flaw) = self.missing_part(&module) {
            return Some(Err(flaw));
        }
        let dtype = |field| module.table.get(&module.key(field)).map(|stored| stored.dtype);
        Some(match (dtype("qweight"), dtype("weight_packed"), dtype("weight"), self.method.as_str()) {
            (Some(_), _, _, "awq") => module.awq(),
            (Some(_), _, _, "gptq") => self.gptq(&mut module),
            (Some(_), ..) => {
                Err(Flaw::Unreadable(format!("`{name}.qweight`, as no config says if it is AWQ or GPTQ")))
            }
            (_, Some(_), _, "compressed-tensors") => module.pack_quantized(),
            (_, _, Some(Dtype::I8), "compressed-tensors") | (_, _, Some(Dtype::F8_E4M3), _) => {
                self.unpacked(&mut module)
            }
            _ => return None,
        })
    }

    /// In compressed-tensors a module reads well without its zero points or its order of columns, but as other
    /// weights. Only the config tells that they are missing.
    fn missing_part(&self, module: &Module) -> Option<Flaw> {
        let has = |field: &str| module.table.contains_key(&module.key(field));
        let schemes: Vec<&Value> =
            self.schemes().map(|scheme| &scheme["weights"]).filter(|weights| weights.is_object()).collect();
        if schemes.is_empty() || !has("weight_scale") {
            return None;
        }
        let is_asymmetric = schemes.iter().all(|weights| weights["symmetric"] == false);
        let is_reordered =
            schemes.iter().all(|weights| weights["actorder"] == "group" || weights["actorder"] == true);
        let (field, key) = if is_asymmetric && !has("weight_zero_point") {
            ("weight_zero_point", "symmetric")
        } else if is_reordered && !has("weight_g_idx") {
            ("weight_g_idx", "actorder")
        } else {
            return None;
        };
        Some(Flaw::Missing(format!("`{}`, which `{key}` calls for", module.key(field))))
    }

    fn gptq(&self, module: &mut Module) -> Result<Scaled, Flaw> {
        let (rows, columns) = (module.rows, module.columns);
        // `dynamic` gives single modules other settings, so the bits are taken from the shape.
        let bits = module.bits("qweight", 0);
        let (height, special) = (32 / bits as usize, self.config["dynamic"].to_string());
        let words = module.words("qweight", [columns.div_ceil(height), rows])?.flipped();
        let scales = module.scales("scales", true)?;
        let count = scales.shape[1];
        let zeros = module.words("qzeros", [count, rows.div_ceil(height)])?.flipped();
        // The first format stores each zero point less one, and subtracts from the whole word.
        let is_first = self.word(&["checkpoint_format", "format"]).is_none_or(|format| format == "gptq");
        let carry = if is_first { u32::MAX / ((1 << bits) - 1) } else { 0 };
        let listed = module.listed("g_idx")?;
        let reorders = (self.config["desc_act"] == true && self.config["static_groups"] != true)
            || special.contains("desc_act");
        let said = self.config["group_size"].as_u64().map(|size| size as usize).filter(|size| *size > 0);
        let size = said.filter(|size| columns.div_ceil(*size) == count).unwrap_or(columns.div_ceil(count));
        if reorders && listed.is_none() && count > 1 {
            return Err(Flaw::Missing(format!("`{}`", module.key("g_idx"))));
        }
        Ok(Scaled {
            zeros: Some(Arc::new(AcrossRows { words: zeros, bits, fields: &PLAIN_ORDER[..height], carry })),
            symmetric: (self.config["sym"] == true && !special.contains("sym"))
                .then_some((1 << (bits - 1)) as f32),
            groups: Groups { size, listed, in_order: !reorders || count == 1 },
            ..module.scaled(Some(bits), Arc::new(AlongRows { words, bits, columns }), scales)
        })
    }

    /// A byte for each weight, and a scale for the tensor, each row, each group or each block.
    fn unpacked(&self, module: &mut Module) -> Result<Scaled, Flaw> {
        let (rows, columns) = (module.rows, module.columns);
        let levels = module.take("weight", &[rows, columns], &[Dtype::I8, Dtype::F8_E4M3])?;
        // Despite its name, the inverse multiplies too.
        let field = if module.table.contains_key(&module.key("weight_scale_inv")) {
            "weight_scale_inv"
        } else {
            "weight_scale"
        };
        let name = module.key(field);
        let scales = float(module.table, &name, None)?;
        let block = self
            .schemes()
            .map(|scheme| &scheme["weights"]["block_structure"])
            .chain([&self.config["weight_block_size"]]);
        let block = block.filter_map(|block| serde_json::from_value::<[usize; 2]>(block.clone()).ok());
        let block = block
            .filter(|block| !block.contains(&0))
            .find(|[a, b]| scales.shape == [rows.div_ceil(*a), columns.div_ceil(*b)]);
        let [scale_rows, size] = match (block, &scales.shape[..]) {
            (Some(block), _) => block,
            (_, [] | [1] | [1, 1]) => [rows, columns],
            (_, [height]) if *height == rows => [1, columns],
            (_, [height, count]) if *height == rows && *count > 0 && columns.is_multiple_of(*count) => {
                [1, columns / count]
            }
            (_, found) => return Err(Flaw::shape(&name, found, &[rows, 1])),
        };
        let scales = Stored { shape: vec![rows.div_ceil(scale_rows), columns.div_ceil(size)], ..scales };
        let widest = self.schemes().filter_map(|scheme| scheme["weights"]["num_bits"].as_u64()).max();
        let bits = (levels.dtype == Dtype::I8).then_some(widest.unwrap_or(8) as u32);
        let zeros = module.table.remove(&module.key("weight_zero_point")).filter(|_| bits.is_some());
        let zeros = zeros.map(|zeros| match zeros.clone().in_rows(scales.shape[0]) {
            Some(zeros) if zeros.dtype == Dtype::I8 && zeros.shape == scales.shape => {
                Ok(Arc::new(zeros) as Shared)
            }
            _ => Err(Flaw::shape(&module.key("weight_zero_point"), &zeros.shape, &scales.shape)),
        });
        let zeros = zeros.transpose()?;
        Ok(Scaled {
            scale_rows,
            symmetric: zeros.is_none().then_some(0.0),
            zeros,
            groups: module.groups(size)?,
            ..module.scaled(bits, Arc::new(levels), scales)
        })
    }
}

impl Module<'_> {
    fn key(&self, field: &str) -> String {
        format!("{}.{field}", self.name)
    }

    fn take(&mut self, field: &str, shape: &[usize], dtypes: &[Dtype]) -> Result<Stored, Flaw> {
        let name = self.key(field);
        match self.table.remove(&name) {
            None => Err(Flaw::Missing(format!("`{name}`"))),
            Some(stored) if stored.shape != shape => Err(Flaw::shape(&name, &stored.shape, shape)),
            Some(stored) if !dtypes.contains(&stored.dtype) => {
                Err(Flaw::Unreadable(format!("`{name}` is {:?}", stored.dtype)))
            }
            Some(stored) => Ok(stored),
        }
    }

    fn words(&mut self, field: &str, shape: [usize; 2]) -> Result<Stored, Flaw> {
        self.take(field, &shape, &[Dtype::I32])
    }

    /// Of a tensor whose `axis` runs along the columns. A shape that fits neither is refused as that of four.
    fn bits(&self, field: &str, axis: usize) -> u32 {
        let words = self.table.get(&self.key(field)).and_then(|stored| stored.shape.get(axis).copied());
        if words == Some(self.columns.div_ceil(4)) { 8 } else { 4 }
    }

    fn listed(&mut self, field: &str) -> Result<Option<Stored>, Flaw> {
        let is_there = self.table.contains_key(&self.key(field));
        is_there.then(|| self.take(field, &[self.columns], &[Dtype::I32, Dtype::I64])).transpose()
    }

    fn groups(&mut self, size: usize) -> Result<Groups, Flaw> {
        let listed = self.listed("weight_g_idx")?;
        Ok(Groups { size, in_order: listed.is_none(), listed })
    }

    /// With a row for each of the module's.
    fn scales(&mut self, field: &str, flip: bool) -> Result<Stored, Flaw> {
        let name = self.key(field);
        let stored = float(self.table, &name, None)?;
        let scales = if flip { stored.clone().flipped() } else { stored.clone() };
        match scales.shape[..] {
            [rows, count] if rows == self.rows && (1..=self.columns).contains(&count) => Ok(scales),
            _ => Err(Flaw::Misshapen(format!("`{name}` is {:?}, for {} outputs", stored.shape, self.rows))),
        }
    }

    /// With groups of one size, in order, and no zero point yet.
    fn scaled(&self, bits: Option<u32>, levels: Shared, scales: Stored) -> Scaled {
        let groups = Groups { size: self.columns.div_ceil(scales.shape[1]), listed: None, in_order: true };
        Scaled {
            name: self.name.into(),
            columns: self.columns,
            bits,
            levels,
            rounds: false,
            scales,
            scale_rows: 1,
            zeros: None,
            symmetric: None,
            groups,
            inputs: None,
        }
    }

    fn require_even(&self, field: &str, scales: &Stored) -> Result<(), Flaw> {
        let (name, count) = (self.key(field), scales.shape[1]);
        let uneven = || {
            Flaw::Misshapen(format!(
                "`{name}` has {count} groups, which do not divide {} inputs",
                self.columns
            ))
        };
        self.columns.is_multiple_of(count).then_some(()).ok_or_else(uneven)
    }

    fn awq(&mut self) -> Result<Scaled, Flaw> {
        let (scales, height) = (self.scales("scales", true)?, self.rows.div_ceil(8));
        let [levels, zeros] =
            [("qweight", self.columns), ("qzeros", scales.shape[1])].map(|(field, count)| {
                let words = self.words(field, [count, height])?.flipped();
                Ok::<Shared, Flaw>(Arc::new(AcrossRows { words, bits: 4, fields: &AWQ_ORDER, carry: 0 }))
            });
        let (levels, zeros) = (levels?, zeros?);
        self.require_even("scales", &scales)?;
        Ok(Scaled { zeros: Some(zeros), ..self.scaled(Some(4), levels, scales) })
    }

    fn pack_quantized(&mut self) -> Result<Scaled, Flaw> {
        let (rows, columns, bits) = (self.rows, self.columns, self.bits("weight_packed", 1));
        let height = 32 / bits as usize;
        let words = self.words("weight_packed", [rows, columns.div_ceil(height)])?;
        self.table.remove(&self.key("weight_shape"));
        let scales = self.scales("weight_scale", false)?;
        self.require_even("weight_scale", &scales)?;
        let count = scales.shape[1];
        let has_zeros = self.table.contains_key(&self.key("weight_zero_point"));
        let zeros =
            has_zeros.then(|| self.words("weight_zero_point", [rows.div_ceil(height), count])).transpose()?;
        Ok(Scaled {
            zeros: zeros.map(|words| {
                Arc::new(AcrossRows { words, bits, fields: &PLAIN_ORDER[..height], carry: 0 }) as Shared
            }),
            symmetric: (!has_zeros).then_some((1 << (bits - 1)) as f32),
            groups: self.groups(columns / count)?,
            ..self.scaled(Some(bits), Arc::new(AlongRows { words, bits, columns }), scales)
        })
    }
}
