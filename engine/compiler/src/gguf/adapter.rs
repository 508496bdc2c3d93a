//! A LoRA adapter as a file of its own, which llama.cpp applies beside the engine.

use enginery_model::{Checkpoint, LoraFactors, Result, Role, Weights};

use super::architectures;
use super::header::{ALIGNMENT, Metadata};
use super::tensors::{self, GgufTensor, Source, TypeOverrides};
use super::value_heads::TiledWeights;
use crate::{Format, Precision};

/// `factors` gives a role's change as the engine needs it. Returns the file's bytes.
pub fn lora_adapter_file(
    checkpoint: &Checkpoint,
    factors: &dyn Fn(Role) -> Result<Option<LoraFactors>>,
) -> Result<Vec<u8>> {
    let model = checkpoint.description();
    let tiled = TiledWeights::new(checkpoint);
    let mut lora_tensors = Vec::new();
    let precision = Precision::new(Format::F32);
    for GgufTensor { name, dimensions, source, .. } in
        tensors::list(model, precision, &TypeOverrides::new(), &|role| checkpoint.storage(role))
    {
        let (Source::Roles(roles), &[columns, rows]) = (source, &dimensions[..]) else { continue };
        let parts = roles.iter().map(|(role, _)| factors(*role)).collect::<Result<Vec<_>>>()?;
        let rank: usize = parts.iter().flatten().map(|part| part.rank).sum();
        if rank == 0 {
            continue;
        }
        // Where the runtime fuses several matrices into one tensor, their factors are joined block-diagonally: each
        // matrix uses its own range of the LoRA rank, and has zeros in the rest.
        let (mut left, mut right) = (Vec::new(), Vec::<f32>::new());
        for ((role, _), part) in roles.iter().zip(parts) {
            let mut block = vec![0f32; model.shape(*role).rows * rank];
            let first_rank = right.len() / columns;
            if let Some(part) = part {
                let part = tiled.reorder_lora(*role, part);
                for (row, values) in block.chunks_mut(rank).zip(part.left.chunks(part.rank)) {
                    row[first_rank..first_rank + part.rank].copy_from_slice(values);
                }
                right.extend(part.right);
            }
            if let Some(order) = architectures::of(model).row_order(model, *role) {
                order.apply(bytemuck::cast_slice_mut(&mut block), size_of::<f32>() * rank);
            }
            left.extend(block);
        }
        for (side, dimensions, values) in [("a", vec![columns, rank], right), ("b", vec![rank, rows], left)] {
            let name = format!("{name}.lora_{side}");
            let source = Source::Computed(values);
            lora_tensors.push(GgufTensor {
                name,
                dimensions,
                wanted: Format::F32,
                format: Format::F32,
                source,
            });
        }
    }
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", model.gguf.name);
    metadata.set("general.type", "adapter");
    metadata.set("adapter.type", "lora");
    let mut file = metadata.into_header(&tensors::entries(&lora_tensors), ALIGNMENT);
    for tensor in lora_tensors {
        if let Source::Computed(values) = tensor.source {
            file.extend(bytemuck::cast_slice(&values));
            file.resize(file.len().next_multiple_of(ALIGNMENT), 0);
        }
    }
    Ok(file)
}
