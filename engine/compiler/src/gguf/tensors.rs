//! The file's tensors: their names, types and sources.

use std::f64::consts::TAU;

use enginery_model::{Description, Part, Role, RopeScaling};

use crate::{Format, Precision};

pub struct Tensor {
    pub name: String,
    /// The row length comes first, as in ggml.
    pub dimensions: Vec<usize>,
    pub wanted: Format,
    pub format: Format,
    pub source: Source,
}

pub enum Source {
    /// One role, or the experts of one part, stacked.
    Roles(Vec<Role>),
    Computed(Vec<f32>),
}

impl Tensor {
    pub fn weights(&self) -> usize {
        self.dimensions.iter().product()
    }

    pub fn bytes(&self) -> usize {
        self.format.bytes(self.weights())
    }
}

pub fn list(model: &Description, precision: Precision) -> Vec<Tensor> {
    let roles: Vec<Role> = model.roles().collect();
    let stacks = roles.chunk_by(|a, b| name(*a) == name(*b)).map(|roles| {
        let (rows, columns) = model.shape(roles[0]);
        let dimensions = match roles[0] {
            Role::Expert { .. } => vec![columns, rows, roles.len()],
            role if role.is_vector() => vec![columns],
            _ => vec![columns, rows],
        };
        let wanted = precision.wanted(model, roles[0]);
        let format = wanted.fitting(columns);
        Tensor { name: name(roles[0]), dimensions, wanted, format, source: Source::Roles(roles.to_vec()) }
    });
    rope_divisors(model).into_iter().chain(stacks).collect()
}

fn name(role: Role) -> String {
    let stem = |part| match part {
        Part::AttentionNorm => "attn_norm",
        Part::Query => "attn_q",
        Part::Key => "attn_k",
        Part::Value => "attn_v",
        Part::Output => "attn_output",
        Part::FeedForwardNorm => "ffn_norm",
        Part::Router => "ffn_gate_inp",
        Part::Gate => "ffn_gate",
        Part::Up => "ffn_up",
        Part::Down => "ffn_down",
    };
    match role {
        Role::Embedding => "token_embd.weight".into(),
        Role::FinalNorm => "output_norm.weight".into(),
        Role::Head => "output.weight".into(),
        Role::Weight { layer, part } => format!("blk.{layer}.{}.weight", stem(part)),
        Role::Bias { layer, part } => format!("blk.{layer}.{}.bias", stem(part)),
        Role::Expert { layer, part, .. } => format!("blk.{layer}.{}_exps.weight", stem(part)),
    }
}

/// What llama.cpp divides each rotary frequency by.
fn rope_divisors(model: &Description) -> Option<Tensor> {
    let RopeScaling::Llama3 { factor, low, high, original_positions } = model.rope.scaling else {
        return None;
    };
    let divisors = (0..model.head_size).step_by(2).map(|feature| {
        let wavelength = TAU * model.rope.base.powf(feature as f64 / model.head_size as f64);
        if wavelength <= original_positions / high {
            1.0
        } else if wavelength >= original_positions / low {
            factor as f32
        } else {
            let blend = (original_positions / wavelength - low) / (high - low);
            (1.0 / ((1.0 - blend) / factor + blend)) as f32
        }
    });
    Some(Tensor {
        name: "rope_freqs.weight".into(),
        dimensions: vec![model.head_size / 2],
        wanted: Format::F32,
        format: Format::F32,
        source: Source::Computed(divisors.collect()),
    })
}
