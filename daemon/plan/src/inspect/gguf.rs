//! Inspects a ready GGUF, which becomes an engine without being compiled.

use std::collections::BTreeMap;

use enginery_artifact::{Contents, Types};
use enginery_base::error::{Error, Result};
use enginery_compiler::gguf::Ready;
use enginery_model::header::gguf::Table;
use enginery_model::text::{Template, Text};
use enginery_model::{Parts, Problem, Summary};
use enginery_runtime::ggml::Type;
use enginery_spec::Job;
use serde_json::json;

use crate::choices::CompileChoices;
use crate::host_info::HostInfo;
use crate::inspection::{Inspection, RoundingBits, bits_per_weight};
use crate::ready_gguf;

pub fn inspect_gguf(job: &Job, host: &HostInfo, parts: &Parts, tables: &[&Table]) -> Result<Inspection> {
    let file = &parts.headers[0].file;
    let ready = Ready(tables.into());
    ready.check_parts()?;
    let mut summary = Summary::of_gguf(file, tables)?;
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
        text = Some(Text::load(&parts.files, template.as_deref())?.fitted(summary.vocabulary));
    }
    let mut warnings = Vec::new();
    if job.reference.is_none() {
        let warning =
            "there is no reference to compare this GGUF with; `validate.reference` can name its original";
        warnings.push(warning.into());
    }
    let data_bytes: u64 = tables.iter().map(|table| table.data.end - table.data.start).sum();
    let contents = Contents {
        architecture: json!(summary),
        precision,
        bits_per_weight: bits_per_weight(data_bytes, summary.parameters),
        fallbacks: Vec::new(),
        bytes: ready.bytes(),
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
fn measure_precision(parts: &Parts, tables: &[&Table]) -> Result<(Types, u32)> {
    let mut shares = BTreeMap::<String, TypeShare>::new();
    let mut head_type = None;
    for (header, table) in parts.headers.iter().zip(tables) {
        for tensor in &table.tensors {
            let malformed =
                |cause| Problem::malformed(&header.file, format!("`{:.100}` {cause}", tensor.name));
            let Some((type_name, bytes)) =
                Type::measure(tensor.ggml_type, tensor.weights(), tensor.dimensions[0])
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
                share.weights = share.weights.saturating_add(tensor.weights());
                share.bytes = share.bytes.saturating_add(bytes);
            }
        }
    }
    let Some((main_type, share)) = shares.into_iter().max_by_key(|(_, share)| *share) else {
        return Err(Problem::malformed(&parts.headers[0].file, "it has no tensors").into());
    };
    let stored_bits = (share.bytes.saturating_mul(8) / share.weights.max(1)) as u32;
    // Types such as q4_1 spend a whole bit of each weight on a scale and a minimum.
    let bits = stored_bits - u32::from(main_type.ends_with("_1"));
    Ok((Types { head: head_type.unwrap_or(main_type.clone()), weights: main_type }, bits))
}
