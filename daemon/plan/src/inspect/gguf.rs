//! Inspects a ready GGUF, which becomes an engine without being compiled.

use std::collections::BTreeMap;

use enginery_artifact::{EngineContents, TypeNames, expert_bytes_by_layer};
use enginery_base::error::{Error, Result};
use enginery_compiler::gguf::PrebuiltGguf;
use enginery_model::header::gguf::GgufMetadata;
use enginery_model::text::{Template, TextProcessor};
use enginery_model::{Problem, Summary, WeightsMetadata};
use enginery_runtime::ggml::{GgmlType, StoredSize};
use enginery_spec::Job;
use serde_json::json;

use crate::choices::CompileChoices;
use crate::host_info::HostInfo;
use crate::inspection::{Inspection, RoundingBits, bits_per_weight};
use crate::ready_gguf;

pub fn inspect_gguf(
    job: &Job,
    host: &HostInfo,
    parts: &WeightsMetadata,
    tables: &[&GgufMetadata],
) -> Result<Inspection> {
    let file = &parts.headers[0].file;
    let ready = PrebuiltGguf(tables.into());
    ready.check_parts()?;
    let mut summary = Summary::from_gguf(file, tables)?;
    summary.ignored_window = summary.lost_window_beside(&parts.files).or(summary.ignored_window);
    ready.check_header(file, &summary)?;
    if !(host.knows_architecture)(&summary.family) {
        let message = format!("{file}: the runtime does not know the architecture `{}`", summary.family);
        return Err(Error::stall(message, "a newer Enginery may; until then, choose another model"));
    }
    let (precision, bits) = measure_precision(parts, tables)?;

    let template = ready_gguf::chat_template(job.template.as_deref(), parts)?;
    // The template must compile even if there is no tokenizer to load it with.
    Template::load(&parts.files, template.as_deref(), &BTreeMap::new())?;
    let mut text = None;
    if parts.files.has_tokenizer() {
        text = Some(
            TextProcessor::load(&parts.files, template.as_deref())?
                .truncated_to_embedding(summary.vocabulary),
        );
    }
    let mut warnings = Vec::new();
    if job.reference.is_none() {
        let warning =
            "there is no reference to compare this GGUF with; `validate.reference` can name its original";
        warnings.push(warning.into());
    }
    let data_bytes: u64 = tables.iter().map(|table| table.data.end - table.data.start).sum();
    let tensor_sizes = tables.iter().flat_map(|table| &table.tensors).filter_map(|tensor| {
        let size = GgmlType::name_and_size(tensor.ggml_type, tensor.weight_count(), tensor.dimensions[0])?;
        Some((&*tensor.name, size.bytes))
    });
    let contents = EngineContents {
        architecture: json!(summary),
        precision,
        bits_per_weight: bits_per_weight(data_bytes, summary.parameters),
        fallbacks: Vec::new(),
        bytes: ready.bytes(),
        expert_bytes: expert_bytes_by_layer(tensor_sizes),
        keeps_integers: false,
        quantization: None,
        summary,
    };
    let bits = RoundingBits::uniform(bits);
    Ok(Inspection { contents, choices: CompileChoices::default(), text, bits, reference: None, warnings })
}

/// How much of the layers is stored in one ggml type.
#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TypeShare {
    weights: u64,
    bytes: u64,
}

/// Checks that each tensor lies within its file. Returns the types of the head and of most weights, and the bit
/// width of the latter.
fn measure_precision(parts: &WeightsMetadata, tables: &[&GgufMetadata]) -> Result<(TypeNames, u32)> {
    let mut shares = BTreeMap::<String, TypeShare>::new();
    let mut head_type = None;
    for (header, table) in parts.headers.iter().zip(tables) {
        for tensor in &table.tensors {
            let malformed =
                |cause| Problem::malformed(&header.file, format!("`{:.100}` {cause}", tensor.name));
            let Some(StoredSize { type_name, bytes }) =
                GgmlType::name_and_size(tensor.ggml_type, tensor.weight_count(), tensor.dimensions[0])
            else {
                return Err(malformed("has a type that the runtime lacks, or rows that do not fit it").into());
            };
            if tensor.offset.saturating_add(bytes) > table.data.end - table.data.start {
                return Err(malformed("lies beyond the end of the file").into());
            }
            if tensor.name == "output.weight" || (tensor.name == "token_embd.weight" && head_type.is_none()) {
                head_type = Some(type_name.clone());
            }
            let share = shares.entry(type_name).or_default();
            // Only the layers count, because a small model's embedding would outweigh them.
            if tensor.name.starts_with("blk.") {
                share.weights = share.weights.saturating_add(tensor.weight_count());
                share.bytes = share.bytes.saturating_add(bytes);
            }
        }
    }
    let Some((main_type, share)) = shares.into_iter().max_by_key(|(_, share)| *share) else {
        return Err(Problem::malformed(&parts.headers[0].file, "it has no tensors").into());
    };
    let stored_bits = (share.bytes.saturating_mul(8) / share.weights.max(1)) as u32;
    // The division drops the fraction of a bit that scales add to each weight. Types such as q4_1 add a whole bit, for
    // a scale and a minimum, so that bit is subtracted.
    let bits = stored_bits - u32::from(main_type.ends_with("_1"));
    Ok((TypeNames { head: head_type.unwrap_or(main_type.clone()), weights: main_type }, bits))
}
