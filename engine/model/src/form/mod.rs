//! The forms in which checkpoints come. Each hands out tensors as `transformers` would hold them.

mod activations;
mod meta;
mod nvidia;
mod quantized;
mod standard;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::family::{Family, Locate, Place};
use crate::files::{CONFIG, is_meta};
use crate::header::Table;
use crate::tensor::{Beside, Shared, Stack, Stored, flat};
use crate::{Description, Parts, Problem, Quantizers, Result, Role};

pub trait Form {
    /// Whether it has something under the name of this place's module.
    fn offers(&self, _place: &Place) -> bool {
        true
    }

    /// Forgets a tensor that is only a second name of the other, as PyTorch stores a tied head.
    fn drop_alias(&mut self, _alias: &Place, _other: &Place) {}

    /// The place's whole tensor. What it is made of counts as used.
    fn take(&mut self, model: &Description, role: Role, place: &Place) -> Result<Shared, Flaw>;

    /// How activations are rounded. It is asked once every role has its tensor.
    fn quantizers(&self, _model: &Description, _locate: Locate) -> Result<Quantizers, Flaw> {
        Ok(Quantizers::new())
    }

    fn finish(self: Box<Self>) -> Rest;
}

/// What is left when every role has its tensor.
#[derive(Default)]
pub struct Rest {
    pub unused: Vec<String>,
    /// Tensors that play no part, provided that they are all zero.
    pub zeros: Vec<(String, Stored)>,
    /// It has scales for rounding activations that [`Form::quantizers`] does not give.
    pub has_unread_scales: bool,
}

/// Each names the tensor.
pub enum Flaw {
    Missing(String),
    Misshapen(String),
    Unreadable(String),
}

impl Flaw {
    pub fn shape(name: &str, found: &[usize], expected: &[usize]) -> Self {
        Self::Misshapen(format!("`{name}` is {found:?}, not {expected:?}"))
    }
}

/// The contents of `config.json`, or what stands for it.
pub fn config(parts: &Parts) -> Result<Map<String, Value>> {
    if parts.headers.iter().any(|header| is_meta(&header.file)) {
        meta::config(parts)
    } else {
        parts.files.object(CONFIG)
    }
}

pub fn of(parts: &Parts, family: Family) -> Result<Box<dyn Form>> {
    let tables = || parts.headers.iter().map(|header| header.tensors.clone()).collect();
    Ok(match parts.headers.first().map_or("", |header| &header.file) {
        file if is_meta(file) => Box::new(meta::Meta(tables())),
        file if file.ends_with(".npz") => Box::new(nvidia::Ranks::new(tables())),
        _ => Box::new(standard::Standard::new(parts, family)?),
    })
}

/// Takes a tensor of floats out of a table. `None` stands for any shape.
pub fn float(table: &mut Table, name: &str, shape: Option<&[usize]>) -> Result<Stored, Flaw> {
    let stored = table.remove(name).ok_or_else(|| Flaw::Missing(format!("`{name}`")))?;
    match shape {
        Some(shape) if stored.shape != shape => Err(Flaw::shape(name, &stored.shape, shape)),
        _ if !stored.is_float() => Err(Flaw::Unreadable(format!("`{name}` is {:?}", stored.dtype))),
        _ => Ok(stored),
    }
}

/// One tensor from the equal shares of several ranks. One that all have whole is taken from the first.
fn join(name: &str, shares: Vec<(Shared, Vec<usize>)>, shape: &[usize]) -> Result<Shared, Flaw> {
    let (mut parts, shapes): (Vec<_>, BTreeSet<_>) = shares.into_iter().unzip();
    let (count, whole, share) =
        (parts.len(), flat(shape), shapes.first().map_or((0, 0), |shape| flat(shape)));
    match share {
        _ if shapes.len() > 1 => Err(Flaw::Misshapen(format!("the shards of `{name}` are {shapes:?}"))),
        _ if share == whole => Ok(parts.swap_remove(0)),
        (height, columns) if (count * height, columns) == whole => {
            Ok(Arc::new(Stack { parts, height, columns }))
        }
        (rows, width) if (rows, count * width) == whole => Ok(Arc::new(Beside { parts, width })),
        _ => {
            Err(Flaw::Misshapen(format!("`{name}` is {count} times {:?}, not {shape:?}", [share.0, share.1])))
        }
    }
}

/// For a form that knows tensors by their roles.
fn require_whole(model: &Description, role: Role, place: &Place) -> Result<(), Flaw> {
    let ((rows, columns), (height, width)) = (model.shape(role), flat(&place.shape));
    let is_plain = rows * columns == height * width && place.offset == 0.0 && !place.transposed;
    let refusal =
        || Flaw::Unreadable(format!("`{}` of a {} model, in this form", place.tensor, model.family));
    is_plain.then_some(()).ok_or_else(refusal)
}

fn unsupported(cause: impl std::fmt::Display) -> Problem {
    Problem::new(
        format!("{CONFIG}: `quantization_config`: {cause}"),
        "name the unquantized original. AWQ, GPTQ and compressed-tensors of 4 or 8 bits, and FP8, are read",
    )
}
