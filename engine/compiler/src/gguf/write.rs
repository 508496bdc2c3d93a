//! Streams the weights into the file: read, reorder, round, write, a few rows at a time.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use enginery_model::digest::Hasher;
use enginery_model::{BLOCK, Description, Error, Result, Role, Shape, Weights};
use enginery_reference::Matrix;
use rayon::prelude::*;

use super::architectures;
use super::blueprint::Blueprint;
use super::header::ALIGNMENT;
use super::tensors::{GgufTensor, Source};
use super::value_heads::TiledWeights;
use crate::Format;
use crate::calibrate::WorkFolder;
use crate::quantize::{encode, repack};

/// A task has few enough weights to stay in a core's cache.
const TASK_WEIGHTS: usize = 1 << 16;
/// This many tasks are encoded while those before them are written. This bounds the memory.
const BATCH_TASKS: usize = 256;

enum Task<'a> {
    Copy(&'a [u8]),
    /// With `repacks`, the checkpoint's own integers are taken over.
    Encode {
        role: Role,
        format: Format,
        first_row: usize,
        rows: usize,
        repacks: bool,
    },
    Transpose {
        role: Role,
        format: Format,
        first_row: usize,
        rows: usize,
    },
}

impl Blueprint {
    /// Writes the file and returns its digest. `progress` gets the bytes written so far.
    /// A role that a calibration has left in `work` is taken from there. That calibration must have run on
    /// [`TiledWeights`].
    pub fn write(
        &self,
        weights: &dyn Weights,
        work: Option<&WorkFolder>,
        path: &Path,
        progress: &mut dyn FnMut(u64),
    ) -> Result<String> {
        let weights: &dyn Weights = &TiledWeights::new(weights);
        let mut file = File::create_new(path).map_err(Error::io(path))?;
        let mut digest = Hasher::default();
        let mut written = 0;
        let mut encoded: Vec<Vec<u8>> = Vec::new();
        let header = self.header_with_soft_prompt(weights)?;
        let mut tasks = self.tasks(&header, weights.description());
        // Each round writes the batch that the round before encoded, so the last round has an empty batch.
        loop {
            let batch: Vec<Task> = tasks.by_ref().take(BATCH_TASKS).collect();
            let (stored, next) = rayon::join(
                || -> std::io::Result<()> {
                    for bytes in &encoded {
                        digest.update(bytes);
                        file.write_all(bytes)?;
                    }
                    Ok(())
                },
                || {
                    batch
                        .par_iter()
                        .map_init(Vec::new, |buffer, task| task.run(weights, work, buffer))
                        .collect::<Vec<_>>()
                },
            );
            stored.map_err(Error::io(path))?;
            written += encoded.iter().map(|bytes| bytes.len() as u64).sum::<u64>();
            progress(written);
            // The results are checked in order, so that the first damaged tensor is the one named, whichever thread was faster.
            encoded = next.into_iter().collect::<Result<_>>()?;
            if batch.is_empty() {
                return Ok(digest.finish());
            }
        }
    }

    fn header_with_soft_prompt(&self, weights: &dyn Weights) -> Result<Vec<u8>> {
        let (model, mut header) = (weights.description(), self.header.clone());
        if model.soft_prompt > 0 {
            let scale = model.scales.lookup.filter(|_| model.gguf.scales_vectors).unwrap_or(1.0) as f32;
            let values: Vec<f32> =
                weights.read_all(Role::SoftPrompt)?.iter().map(|value| value / scale).collect();
            encode(Format::F32, &values, &mut header[self.soft_prompt.clone()])
                .map_err(|weight| weight.into_problem(&weights.name(Role::SoftPrompt), Format::F32))?;
        }
        Ok(header)
    }

    /// The tasks are made as they are needed, since a list of them would grow with the model.
    fn tasks<'a>(&'a self, header: &'a [u8], model: &'a Description) -> impl Iterator<Item = Task<'a>> {
        let tensors = self.tensors.iter().flat_map(|tensor| {
            let padding = tensor.bytes().next_multiple_of(ALIGNMENT) - tensor.bytes();
            tensor_tasks(tensor, model).chain([Task::Copy(&[0; ALIGNMENT][..padding])])
        });
        std::iter::once(Task::Copy(header)).chain(tensors)
    }
}

fn tensor_tasks<'a>(
    tensor: &'a GgufTensor,
    model: &'a Description,
) -> Box<dyn Iterator<Item = Task<'a>> + 'a> {
    let format = tensor.format;
    match tensor.source {
        Source::Computed(ref values) => Box::new(std::iter::once(Task::Copy(bytemuck::cast_slice(values)))),
        Source::Transposed { role, run } => {
            let first_rows = (0..model.shape(role).rows).step_by(run);
            Box::new(first_rows.map(move |first_row| Task::Transpose { role, format, first_row, rows: run }))
        }
        Source::Roles(ref roles) => Box::new(roles.iter().flat_map(move |&(role, stored)| {
            let Shape { rows, columns } = model.shape(role);
            // A task gets whole periods of rows, so that it can reorder them.
            let unit = architectures::of(model).row_order(model, role).map_or(1, |order| order.period());
            let step = TASK_WEIGHTS.div_ceil(columns).next_multiple_of(unit);
            (0..rows).step_by(step).map(move |first_row| Task::Encode {
                role,
                format,
                first_row,
                rows: step.min(rows - first_row),
                repacks: format.stores_losslessly(stored),
            })
        })),
    }
}

/// Encodes the transpose of these rows. No scales are folded into such a role, so no calibration has changed it.
fn encode_transposed(
    weights: &dyn Weights,
    role: Role,
    rows: Range<usize>,
    format: Format,
) -> Result<Vec<u8>> {
    let values = Matrix::read(weights, role, rows)?.transposed().values;
    let mut bytes = vec![0; format.bytes(values.len())];
    encode(format, &values, &mut bytes).map_err(|weight| weight.into_problem(&weights.name(role), format))?;
    Ok(bytes)
}

impl Task<'_> {
    fn run(
        &self,
        weights: &dyn Weights,
        work: Option<&WorkFolder>,
        values: &mut Vec<f32>,
    ) -> Result<Vec<u8>> {
        let (role, format, first_row, rows, repacks) = match *self {
            Self::Copy(bytes) => return Ok(bytes.to_vec()),
            Self::Transpose { role, format, first_row, rows } => {
                return encode_transposed(weights, role, first_row..first_row + rows, format);
            }
            Self::Encode { role, format, first_row, rows, repacks } => {
                (role, format, first_row, rows, repacks)
            }
        };
        let model = weights.description();
        let columns = model.shape(role).columns;
        let mut bytes = vec![0; format.bytes(rows * columns)];
        let is_calibrated = match work {
            Some(work) => work.read(role, format.bytes(first_row * columns), &mut bytes)?,
            None => false,
        };
        if !is_calibrated {
            values.resize(rows * columns, 0.0);
            weights.read(role, first_row, values)?;
            let result = if repacks {
                let mut scales = vec![0.0; values.len() / BLOCK];
                weights.read_scales(role, first_row, &mut scales)?;
                repack(format, values, &scales, &mut bytes)
            } else {
                encode(format, values, &mut bytes)
            };
            result.map_err(|weight| weight.into_problem(&weights.name(role), format))?;
        }
        let architecture = architectures::of(model);
        if !role.is_quantizable() {
            let mut values: Vec<f32> =
                bytes.chunks(size_of::<f32>()).map(bytemuck::pod_read_unaligned).collect();
            architecture.transform(model, role, &mut values);
            bytes.copy_from_slice(bytemuck::cast_slice(&values));
        }
        if let Some(order) = architecture.row_order(model, role) {
            order.apply(&mut bytes, format.bytes(if role.is_vector() { 1 } else { columns }));
        }
        Ok(bytes)
    }
}
