//! The file's tensors: their names, types and sources.

use std::collections::{BTreeMap, HashMap};
use std::f64::consts::TAU;

use enginery_model::header::gguf::GgufTensorInfo as Entry;
use enginery_model::{Description, Role, RopeScaling, Shape, Storage};

use super::architectures;
use super::header::ALIGNMENT;
use crate::{Format, Precision};

/// A rotary frequency that is divided by this turns its pair by nothing that a float32 can show.
const STILL_PAIR_DIVISOR: f32 = 1e30;

/// Types that override the precision, by the name of a tensor in the file.
pub type TypeOverrides = BTreeMap<String, Format>;

pub struct GgufTensor {
    pub name: String,
    /// The row length comes first, as in ggml.
    pub dimensions: Vec<usize>,
    /// The type that was asked for. `format` differs from it if the row length is no multiple of this type's block
    /// size.
    pub wanted: Format,
    pub format: Format,
    pub source: Source,
}

pub enum Source {
    /// One role, or several one below the other: fused parts, or the experts of one part.
    Roles(Vec<(Role, Storage)>),
    /// One role, of which each `run` rows are transposed.
    Transposed {
        role: Role,
        run: usize,
    },
    Computed(Vec<f32>),
}

impl GgufTensor {
    pub fn weights(&self) -> usize {
        self.dimensions.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.format.bytes(self.weights())
    }
}

pub fn list(
    model: &Description,
    precision: Precision,
    types: &TypeOverrides,
    storage: &dyn Fn(Role) -> Storage,
) -> Vec<GgufTensor> {
    let architecture = architectures::of(model);
    // Roles with the same name in the file are stacked into one tensor.
    let mut stacks: Vec<Vec<(Role, Storage)>> = Vec::new();
    let mut index_by_name = HashMap::new();
    for role in model.roles().filter(|role| *role != Role::SoftPrompt) {
        let index = *index_by_name.entry(architecture.tensor_name(model, role)).or_insert(stacks.len());
        if index == stacks.len() {
            stacks.push(Vec::new());
        }
        stacks[index].push((role, storage(role)));
    }
    let mut tensors = rope_divisors(model);
    tensors.extend(stacks.into_iter().map(|roles| stacked_tensor(model, precision, types, roles)));
    tensors
}

fn stacked_tensor(
    model: &Description,
    precision: Precision,
    types: &TypeOverrides,
    roles: Vec<(Role, Storage)>,
) -> GgufTensor {
    let (first, _) = roles[0];
    let Shape { rows, columns } = model.shape(first);
    let shapes = roles.iter().map(|(role, _)| model.shape(*role));
    let dimensions = match first {
        Role::Expert { .. } => vec![columns, rows, roles.len()],
        Role::ExpertBias { .. } => vec![columns, roles.len()],
        _ if first.is_vector() => vec![shapes.map(|shape| shape.columns).sum()],
        _ => vec![columns, shapes.map(|shape| shape.rows).sum()],
    };
    let architecture = architectures::of(model);
    let dimensions = architecture.dimensions(model, first, dimensions);
    let name = architecture.tensor_name(model, first);
    // The tensor gets the finest type that any of its roles wants. `Format` is ordered from the finest, hence `min`.
    let finest = roles.iter().map(|(role, stored)| precision.wanted(model, *role, *stored)).min();
    let wanted = types.get(&name).copied().or(finest).unwrap_or(Format::F32);
    if let Some(run) = architecture.transposed_run(model, first) {
        // The blocks run across the role's rows, where no calibration can guide them. So they keep eight bits.
        let wanted = wanted.min(Format::Q8_0);
        return GgufTensor {
            name,
            dimensions: vec![run, columns, rows / run],
            wanted,
            format: wanted.fallback_for_row(run),
            source: Source::Transposed { role: first, run },
        };
    }
    GgufTensor {
        name,
        dimensions,
        wanted,
        format: wanted.fallback_for_row(columns),
        source: Source::Roles(roles),
    }
}

/// The header's entries for these tensors, whose data follows in the same order.
pub fn entries(tensors: &[GgufTensor]) -> Vec<Entry> {
    let mut entries = Vec::new();
    let mut offset = 0;
    for tensor in tensors {
        let dimensions = tensor.dimensions.iter().map(|size| *size as u64).collect();
        entries.push(Entry {
            name: tensor.name.clone(),
            dimensions,
            ggml_type: tensor.format.ggml_type(),
            offset,
        });
        offset += tensor.bytes().next_multiple_of(ALIGNMENT) as u64;
    }
    entries
}

/// Returns the tensors by which llama.cpp divides the rotary frequencies. If the model has only one set of divisors,
/// that set is written under each name that the architecture reads.
fn rope_divisors(model: &Description) -> Vec<GgufTensor> {
    let Some(rope) = &model.rope else { return Vec::new() };
    let tensor = |name: &str, divisors: Vec<f32>| GgufTensor {
        name: format!("{name}.weight"),
        dimensions: vec![divisors.len()],
        wanted: Format::F32,
        format: Format::F32,
        source: Source::Computed(divisors),
    };
    let to_f32 = |factors: &[f64]| factors.iter().map(|factor| *factor as f32).collect();
    let divisors: Vec<f32> = match rope.scaling {
        RopeScaling::LongRope { ref factors, long_factors: Some(ref long_factors), .. } => {
            return vec![
                tensor("rope_factors_long", to_f32(long_factors)),
                tensor("rope_factors_short", to_f32(factors)),
            ];
        }
        RopeScaling::LongRope { ref factors, .. } => to_f32(factors),
        RopeScaling::Llama3 { factor, low, high, original_positions } => {
            let divisors = (0..rope.features).step_by(2).map(|feature| {
                let wavelength = TAU * rope.base.powf(feature as f64 / rope.features as f64);
                if wavelength <= original_positions / high {
                    1.0
                } else if wavelength >= original_positions / low {
                    factor as f32
                } else {
                    let blend = (original_positions / wavelength - low) / (high - low);
                    (1.0 / ((1.0 - blend) / factor + blend)) as f32
                }
            });
            divisors.collect()
        }
        RopeScaling::Proportional { turning_pairs, factor } => {
            let divisor = |pair| if pair < turning_pairs { factor as f32 } else { STILL_PAIR_DIVISOR };
            (0..rope.features / 2).map(divisor).collect()
        }
        _ => return Vec::new(),
    };
    model.gguf.divisors.iter().map(|name| tensor(name, divisors.clone())).collect()
}
