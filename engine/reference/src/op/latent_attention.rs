//! Latent attention, forward and backward. As in `transformers`, the latent is expanded into each head's keys and
//! values. A runtime instead projects the queries into the latent's space.

use enginery_model::{Attention, LatentAttention, Part, Result};

use crate::gradient::OnGradients;
use crate::heads::Heads;
use crate::matrix::{Matrix, add_into};
use crate::op_input::OpInput;
use crate::rope::Rotations;

/// What the matrices that read the block's input give.
struct Compressed {
    /// The queries' latent before its norm, or the queries themselves if they have none.
    queries: Matrix,
    /// The latent of the keys and values before its norm.
    latent: Matrix,
    rotary_key: Matrix,
}

/// The features of each head's query or key, in two matrices.
struct HeadParts {
    unrotated: Matrix,
    rotated: Matrix,
}

pub fn forward(op: &LatentAttention, input: OpInput) -> Result<Matrix> {
    let heads = expand(op, input, &compress(op, input)?)?;
    input.linear(&heads.attend(), Part::Output)
}

/// The gradient of the input, from that of what [`forward`] gives.
pub fn backward(
    op: &LatentAttention,
    input: OpInput,
    gradient: &Matrix,
    on_gradients: OnGradients,
) -> Result<Matrix> {
    let reference = input.reference;
    let compressed = compress(op, input)?;
    let heads = expand(op, input, &compressed)?;
    let attended_gradient =
        reference.linear_backward(&[(input.role(Part::Output), gradient)], &heads.attend(), on_gradients)?;
    let [queries, keys, values] = heads.attend_backward(&attended_gradient);

    let rotations = heads.rows.rotations(input.model().rope.as_ref());
    let reversed: Vec<Rotations> = rotations.into_iter().map(Rotations::reversed).collect();
    let mut queries = HeadParts::split(op, &queries.scaled(score_scale(op)));
    queries.rotated = heads.rows.rotate(queries.rotated, op.rotated_size, &reversed);
    let mut queries = queries.join(op);
    if op.query_rank.is_some() {
        let outputs = [(Part::QueryUp, &queries)];
        queries = latent_backward(input, &compressed.queries, Part::QueryLatentNorm, &outputs, on_gradients)?;
    }

    let keys = HeadParts::split(op, &keys);
    let rotary_key = heads.rows.rotate(sum_heads(&keys.rotated, op.rotated_size), op.rotated_size, &reversed);
    let outputs = [(Part::ValueUp, &values), (Part::KeyUp, &keys.unrotated)];
    let latent = latent_backward(input, &compressed.latent, Part::KvLatentNorm, &outputs, on_gradients)?;

    let outputs = [
        (input.role(Part::KvDown), &latent),
        (input.role(Part::RotaryKey), &rotary_key),
        (input.role(first_query_part(op)), &queries),
    ];
    reference.linear_backward(&outputs, input.x, on_gradients)
}

fn first_query_part(op: &LatentAttention) -> Part {
    if op.query_rank.is_some() { Part::QueryDown } else { Part::Query }
}

fn score_scale(op: &LatentAttention) -> f64 {
    op.score_factor / (op.head_size() as f64).sqrt()
}

fn compress(op: &LatentAttention, input: OpInput) -> Result<Compressed> {
    Ok(Compressed {
        latent: input.linear(input.x, Part::KvDown)?,
        rotary_key: input.linear(input.x, Part::RotaryKey)?,
        queries: input.linear(input.x, first_query_part(op))?,
    })
}

/// Computes the queries, keys and values as the heads read them.
fn expand<'a>(op: &LatentAttention, input: OpInput<'a>, compressed: &Compressed) -> Result<Heads<'a>> {
    let model = input.model();
    let rows = input.token_rows();
    let rotations = rows.rotations(model.rope.as_ref());

    let mut queries = compressed.queries.clone();
    if op.query_rank.is_some() {
        queries = input.linear(&input.norm(queries, Part::QueryLatentNorm)?, Part::QueryUp)?;
    }
    let mut queries = HeadParts::split(op, &queries.scaled(score_scale(op)));
    queries.rotated = rows.rotate(queries.rotated, op.rotated_size, &rotations);

    let latent = input.norm(compressed.latent.clone(), Part::KvLatentNorm)?;
    let values = input.linear(&latent, Part::ValueUp)?;
    let rotary_key = rows.rotate(compressed.rotary_key.clone(), op.rotated_size, &rotations);
    let keys = HeadParts {
        unrotated: input.linear(&latent, Part::KeyUp)?,
        rotated: repeat_head(&rotary_key, op.heads),
    };

    let attention =
        Attention { heads: op.heads, kv_heads: op.heads, head_size: op.head_size(), ..Attention::default() };
    Ok(Heads {
        model,
        op: attention,
        rows,
        queries: queries.join(op),
        keys: keys.join(op),
        values,
        sinks: None,
    })
}

/// The gradient of a `latent` before its `norm`, from those of the outputs of the matrices that read it.
fn latent_backward(
    input: OpInput,
    latent: &Matrix,
    norm: Part,
    outputs: &[(Part, &Matrix)],
    on_gradients: OnGradients,
) -> Result<Matrix> {
    let outputs: Vec<_> = outputs.iter().map(|(part, gradient)| (input.role(*part), *gradient)).collect();
    let normalized = input.norm(latent.clone(), norm)?;
    let gradient = input.reference.linear_backward(&outputs, &normalized, on_gradients)?;
    input.reference.norm_backward(latent, input.role(norm), gradient)
}

impl HeadParts {
    fn split(op: &LatentAttention, whole: &Matrix) -> Self {
        let heads = || whole.values.chunks(op.head_size());
        let unrotated = heads().map(|head| &head[..op.unrotated_size]);
        let rotated = heads().map(|head| &head[op.unrotated_size..]);
        Self {
            unrotated: Matrix::from_rows(op.heads * op.unrotated_size, unrotated),
            rotated: Matrix::from_rows(op.heads * op.rotated_size, rotated),
        }
    }

    fn join(self, op: &LatentAttention) -> Matrix {
        let unrotated = self.unrotated.values.chunks(op.unrotated_size);
        let heads = unrotated.zip(self.rotated.values.chunks(op.rotated_size));
        Matrix::from_rows(op.heads * op.head_size(), heads.flat_map(|(first, second)| [first, second]))
    }
}

/// Gives each of `heads` heads a copy of the one that `x` has.
fn repeat_head(x: &Matrix, heads: usize) -> Matrix {
    let copies = x.values.chunks(x.columns).flat_map(|row| std::iter::repeat_n(row, heads));
    Matrix::from_rows(heads * x.columns, copies)
}

fn sum_heads(x: &Matrix, head_size: usize) -> Matrix {
    Matrix::zeros(x.rows(), head_size).map_rows(|token, sum| {
        for head in x.row(token).chunks(head_size) {
            add_into(sum, head);
        }
    })
}
