//! The `.npz` files of NVIDIA's AMMO and ModelOpt, one for each tensor-parallel rank.

use std::collections::HashMap;
use std::sync::Arc;

use safetensors::Dtype;

use super::{Flaw, Form, Rest, float, join, require_whole};
use crate::family::Place;
use crate::header::Table;
use crate::tensor::{AcrossRows, Groups, Rearranged, Scaled, Shared, Stack, Stored, flat};
use crate::{Description, Part, Role};

/// With AWQ the vocabulary is padded to a multiple of this on each rank.
const PADDING: usize = 64;

pub struct Ranks(Vec<Rank>);

struct Rank {
    table: Table,
    /// Several roles may lie in one module.
    modules: HashMap<String, Module>,
}

#[derive(Clone)]
struct Module {
    tensor: Shared,
    rows: usize,
    columns: usize,
}

impl Ranks {
    pub fn new(tables: Vec<Table>) -> Self {
        // Releases differ in whether experts have a level of their own, and the embedding two.
        let usual = |name: String| {
            name.trim_start_matches("_np:")
                .replace(":experts:", ":")
                .replace("vocab_embedding:weight", "vocab_embedding")
        };
        let tables =
            tables.into_iter().map(|table| table.into_iter().map(|(name, stored)| (usual(name), stored)));
        Self(tables.map(|table| Rank { table: table.collect(), modules: HashMap::new() }).collect())
    }
}

impl Form for Ranks {
    fn offers(&self, place: &Place) -> bool {
        !place.tensor.starts_with("lm_head") || self.0.iter().any(|rank| rank.has("lm_head"))
    }

    fn take(&mut self, model: &Description, role: Role, place: &Place) -> Result<Shared, Flaw> {
        require_whole(model, role, place)?;
        let count = self.0.len();
        let shares = self.0.iter_mut().map(|rank| rank.share(model, role, count));
        let shares = shares.map(|share| share.map(|share| (share.tensor, vec![share.rows, share.columns])));
        let (shares, mut shape): (Vec<_>, _) = (shares.collect::<Result<_, _>>()?, place.shape.clone());
        if matches!(role, Role::Embedding | Role::Head) {
            let is_padded = |rows: &usize| (shape[0]..shape[0] + PADDING * count).contains(rows);
            shape[0] =
                [shares[0].1[0], shares[0].1[0] * count].into_iter().find(is_padded).unwrap_or(shape[0]);
        }
        join(&place.tensor, shares, &shape)
    }

    fn finish(self: Box<Self>) -> Rest {
        let names = self.0.into_iter().flat_map(|rank| rank.table.into_keys());
        let is_scale = |name: &String| {
            name.ends_with("activation_scaling_factor") || name.ends_with("kv_cache_scaling_factor")
        };
        let (scales, unused): (Vec<_>, _) = names.partition(is_scale);
        Rest { unused, zeros: Vec::new(), has_unread_scales: !scales.is_empty() }
    }
}

impl Rank {
    fn share(&mut self, model: &Description, role: Role, ranks: usize) -> Result<Module, Flaw> {
        let (layer, part) = match role.weight() {
            Role::Weight { layer, part } | Role::Expert { layer, part, .. } => (layer, part),
            Role::Embedding => return self.plain("vocab_embedding"),
            Role::FinalNorm => return self.plain("final_layernorm:weight"),
            _ => return self.module("lm_head"),
        };
        let named = |module: &str| format!("layers:{layer}:{module}");
        let module = named(match part {
            Part::AttentionNorm => "input_layernorm",
            Part::Query => "attention:qkv:q",
            Part::Key => "attention:qkv:k",
            Part::Value => "attention:qkv:v",
            Part::Output => "attention:dense",
            Part::FeedForwardNorm => "post_layernorm",
            Part::Router => "mlp:router",
            // What it calls the gate is the up projection.
            Part::Up if model.experts.is_none() => "mlp:gate",
            Part::Gate | Part::Up => "mlp:fc",
            Part::Down => "mlp:proj",
            _ => {
                return Err(Flaw::Unreadable(format!("the norms of a {} model, in this form", model.family)));
            }
        });
        let is_fused = Part::PROJECTIONS.contains(&part) && !self.has(&module);
        let module = if is_fused { named("attention:qkv") } else { module };
        let whole =
            if role.is_bias() { self.plain(&format!("{module}:bias")) } else { self.module(&module) }?;
        let (first, rows, all) = match (role, model.experts) {
            // Each expert has its up rows before its gate rows.
            (Role::Expert { expert, .. }, Some(experts)) => {
                let height = whole.rows / experts.count;
                let rows = if part == Part::Down { height } else { height / 2 };
                let all = experts.count * if part == Part::Down { rows } else { 2 * rows };
                (expert * height + if part == Part::Gate { rows } else { 0 }, rows, all)
            }
            _ if is_fused => {
                let rows = |part: &Part| model.shape(Role::Weight { layer, part: *part }).0 / ranks;
                let before = Part::PROJECTIONS.iter().take_while(|other| **other != part);
                (before.map(rows).sum(), rows(&part), Part::PROJECTIONS.iter().map(rows).sum())
            }
            _ => return Ok(whole),
        };
        if whole.rows != all {
            return Err(Flaw::Misshapen(format!("`{module}` has {} rows, not {all}", whole.rows)));
        }
        let run = Box::new(move |row| (first + row, usize::MAX));
        Ok(Module {
            rows,
            tensor: Arc::new(Rearranged { whole: whole.tensor, columns: whole.columns, run }),
            ..whole
        })
    }

    fn has(&self, module: &str) -> bool {
        self.modules.contains_key(module) || self.table.contains_key(&format!("{module}:weight"))
    }

    fn once(
        &mut self,
        name: &str,
        read: impl FnOnce(&mut Table) -> Result<Module, Flaw>,
    ) -> Result<Module, Flaw> {
        if !self.modules.contains_key(name) {
            self.modules.insert(name.into(), read(&mut self.table)?);
        }
        Ok(self.modules[name].clone())
    }

    fn plain(&mut self, name: &str) -> Result<Module, Flaw> {
        self.once(name, |table| float(table, name, None).map(Module::of))
    }

    fn module(&mut self, name: &str) -> Result<Module, Flaw> {
        self.once(name, |table| quantized(table, name))
    }
}

impl Module {
    fn of(stored: Stored) -> Self {
        let (rows, columns) = flat(&stored.shape);
        Self { tensor: Arc::new(stored), rows, columns }
    }
}

/// The number of scales tells the method: one for FP8, one a row for int8, more for int4.
fn quantized(table: &mut Table, name: &str) -> Result<Module, Flaw> {
    let [weight, scale, input] = ["weight", "weights_scaling_factor", "prequant_scaling_factor"]
        .map(|field| format!("{name}:{field}"));
    if !table.contains_key(&scale) {
        return float(table, &weight, None).map(Module::of);
    }
    let levels = table.remove(&weight).ok_or_else(|| Flaw::Missing(format!("`{weight}`")))?;
    let mut scales = float(table, &scale, None)?;
    let inputs = table.contains_key(&input).then(|| float(table, &input, None)).transpose()?;
    let (experts, height, columns) = match levels.shape[..] {
        [rows, columns] if levels.count() > 0 => (1, rows, columns),
        [experts, rows, columns] if levels.count() > 0 => (experts, rows, columns),
        _ => return Err(Flaw::Misshapen(format!("`{weight}` is {:?}", levels.shape))),
    };
    let (is_float, count) = (levels.is_float(), scales.count());
    if !is_float && ![Dtype::I8, Dtype::U8].contains(&levels.dtype) {
        return Err(Flaw::Unreadable(format!("`{weight}` is {:?}", levels.dtype)));
    }
    let bits = (count > experts).then_some(if count == experts * height { 8 } else { 4 });
    let is_packed = !is_float && bits == Some(4);
    let height = if is_packed { 2 * height } else { height };
    // ModelOpt stores the scales of queries, keys and values group by group.
    if name.contains("qkv")
        && matches!(scales.shape[..], [groups, rows] if rows == height && groups != height)
    {
        scales = scales.flipped();
    }
    let (scale_rows, found) =
        (if bits.is_some() { 1 } else { height * experts / count.max(1) }, scales.shape.clone());
    let scales = scales
        .in_rows(experts * height / scale_rows)
        .filter(|scales| columns.is_multiple_of(scales.shape[1]));
    let scales = scales.filter(|_| bits.is_some() || [1, experts].contains(&count));
    let scales = scales.ok_or_else(|| {
        Flaw::Misshapen(format!("`{scale}` is {found:?}, for weights of {:?}", levels.shape))
    })?;
    if let Some(inputs) = inputs
        .as_ref()
        .filter(|inputs| inputs.transposed || ![columns, experts * columns].contains(&inputs.count()))
    {
        return Err(Flaw::shape(&input, &inputs.shape, &[columns]));
    }
    let (rows, size) = (experts * height, columns / scales.shape[1]);
    let levels: Shared = match bits {
        _ if is_packed => Arc::new(AcrossRows { words: levels, bits: 4, fields: &[0, 1], carry: 0 }),
        // The weights were never rounded, so they are the best that the file has.
        None if is_float && inputs.is_none() => return Ok(Module::of(levels)),
        None if is_float => return Err(Flaw::Unreadable(format!("`{input}` beside one scale"))),
        None => Arc::new(Stored { dtype: Dtype::F8_E4M3, ..levels }),
        Some(_) if is_float => Arc::new(levels),
        Some(_) => Arc::new(Stored { dtype: Dtype::I8, ..levels }),
    };
    // Each expert may have factors of its own for its inputs.
    let parts = (0..experts).map(|expert| {
        let inputs = inputs.clone().map(|inputs| {
            let skipped =
                if inputs.count() > columns { expert * columns * inputs.dtype.bitsize() / 8 } else { 0 };
            Stored { shape: vec![columns], offset: inputs.offset + skipped as u64, ..inputs }
        });
        let whole = Arc::new(Scaled {
            name: weight.clone(),
            columns,
            bits,
            levels: levels.clone(),
            rounds: is_float,
            scales: scales.clone(),
            scale_rows,
            zeros: None,
            symmetric: Some(if is_packed { 8.0 } else { 0.0 }),
            groups: Groups { size, listed: None, in_order: true },
            inputs,
        });
        Arc::new(Rearranged { whole, columns, run: Box::new(move |row| (expert * height + row, usize::MAX)) })
            as Shared
    });
    Ok(Module { tensor: Arc::new(Stack { parts: parts.collect(), height, columns }), rows, columns })
}
