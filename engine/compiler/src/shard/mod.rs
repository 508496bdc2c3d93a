//! Which rank holds which part of a model. Each writer only names and packs what this gives it.

mod cut;
mod split;
#[cfg(test)]
mod tests;
mod validate;

pub use self::split::{Axis, PlacedLayer, Rank, Split, TensorShard};
pub use self::validate::{ShardAlignment, SplitError};
