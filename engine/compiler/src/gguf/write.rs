//! Streams the weights into the file: read, reorder, round, write, a few rows at a time.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use enginery_model::digest::Running;
use enginery_model::{Error, Part, Problem, Result, Role, Weights};
use rayon::prelude::*;

use super::Blueprint;
use super::header::ALIGNMENT;
use super::tensors::Source;
use crate::Format;
use crate::quantize::{Unfit, encode};

/// Weights per task: few enough to stay in a core's cache.
const TASK_WEIGHTS: usize = 1 << 16;
/// Tasks that are rounded while those before them are written. This bounds the memory.
const BATCH_TASKS: usize = 256;

enum Task<'a> {
    Copy(&'a [u8]),
    Round { role: Role, format: Format, first_row: usize, rows: usize },
}

impl Blueprint {
    /// Writes the file and returns its digest. `progress` hears the bytes written so far.
    pub fn write(&self, weights: &dyn Weights, path: &Path, progress: &mut dyn FnMut(u64)) -> Result<String> {
        let mut file = File::create_new(path).map_err(Error::io(path))?;
        let mut digest = Running::default();
        let mut written = 0;
        let mut rounded: Vec<Vec<u8>> = Vec::new();
        // The empty batch at the end writes out the last one.
        for batch in self.tasks(weights).chunks(BATCH_TASKS).chain([&[][..]]) {
            let (stored, next) = rayon::join(
                || {
                    rounded
                        .iter()
                        .inspect(|bytes| digest.update(bytes))
                        .try_for_each(|bytes| file.write_all(bytes))
                },
                || {
                    batch
                        .par_iter()
                        .map_init(Vec::new, |buffer, task| task.run(weights, buffer))
                        .collect::<Result<_>>()
                },
            );
            stored.map_err(Error::io(path))?;
            written += rounded.iter().map(|bytes| bytes.len() as u64).sum::<u64>();
            progress(written);
            rounded = next?;
        }
        Ok(digest.finish())
    }

    fn tasks(&self, weights: &dyn Weights) -> Vec<Task<'_>> {
        let model = weights.description();
        let mut tasks = vec![Task::Copy(&self.header)];
        for tensor in &self.tensors {
            match &tensor.source {
                Source::Computed(values) => tasks.push(Task::Copy(bytemuck::cast_slice(values))),
                Source::Roles(roles) => {
                    let (rows, columns) = model.shape(roles[0]);
                    // Whole heads, so that a task can reorder its rows.
                    let step = TASK_WEIGHTS.div_ceil(columns).next_multiple_of(model.head_size);
                    for &role in roles {
                        tasks.extend((0..rows).step_by(step).map(|first_row| Task::Round {
                            role,
                            format: tensor.format,
                            first_row,
                            rows: step.min(rows - first_row),
                        }));
                    }
                }
            }
            tasks.push(Task::Copy(
                &[0; ALIGNMENT][..tensor.bytes().next_multiple_of(ALIGNMENT) - tensor.bytes()],
            ));
        }
        tasks
    }
}

impl Task<'_> {
    fn run(&self, weights: &dyn Weights, values: &mut Vec<f32>) -> Result<Vec<u8>> {
        let (role, format, first_row, rows) = match *self {
            Self::Copy(bytes) => return Ok(bytes.to_vec()),
            Self::Round { role, format, first_row, rows } => (role, format, first_row, rows),
        };
        let model = weights.description();
        let columns = model.shape(role).1;
        values.resize(rows * columns, 0.0);
        weights.read(role, first_row, values)?;
        match role {
            Role::Weight { part: Part::Query | Part::Key, .. } => {
                interleave(values, model.head_size, columns)
            }
            Role::Bias { part: Part::Query | Part::Key, .. } => interleave(values, model.head_size, 1),
            _ => {}
        }
        let mut bytes = vec![0; format.bytes(values.len())];
        encode(format, values, &mut bytes)
            .map_err(|Unfit(value)| unfit(&weights.name(role), format, value))?;
        Ok(bytes)
    }
}

/// llama.cpp rotates neighbouring features of a head; checkpoints pair its two halves.
fn interleave(values: &mut [f32], head_size: usize, width: usize) {
    for head in values.chunks_mut(head_size * width) {
        let original = head.to_vec();
        let (first, second) = original.split_at(original.len() / 2);
        let rows = first.chunks(width).zip(second.chunks(width)).flat_map(|(a, b)| [a, b]);
        head.chunks_mut(width).zip(rows).for_each(|(to, from)| to.copy_from_slice(from));
    }
}

fn unfit(tensor: &str, format: Format, value: f32) -> Problem {
    if value.is_finite() {
        Problem::new(
            format!("the tensor `{tensor}` holds a weight of {value}, which is too large for {format}"),
            "build it with `quantization: bfloat16` or `float32`",
        )
    } else {
        Problem::new(
            format!("the tensor `{tensor}` holds {value}"),
            "the checkpoint itself is damaged; get it again, or go back to an earlier revision",
        )
    }
}
