//! A folder as `transformers` saves it: floats, or compressed-tensors, AWQ or GPTQ.

use std::collections::HashMap;

use enginery_model::files::{CONFIG, INDEX, SINGLE_WEIGHTS};
use enginery_model::{Description, Part, Place, Role};
use enginery_reference::Numbers;
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::tensor::{Shares, Tensor, rows, signed, transpose, word_bytes, words};
use super::{Artifact, File, Float, Packing, Scheme, other_family};
use crate::quantize::{Codes, Plain, Span};
use crate::shard::Share;

const FAMILIES: [&str; 13] = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "granite",
    "granitemoe",
    "phi3",
    "glm",
    "glm4",
    "gemma2",
    "gemma3_text",
];
const MAX_FILE_BYTES: u64 = 4 << 30;
/// The output that each field of an AWQ word holds.
const AWQ_ORDER: [usize; 8] = [0, 2, 4, 6, 1, 3, 5, 7];

pub fn misfit(artifact: &Artifact, model: &Description) -> Option<String> {
    let is_stacked = |role| artifact.scheme.form(role).is_some() && model.place(role).shape.len() > 2;
    other_family(model, &FAMILIES).or_else(|| {
        let cause = "its quantized forms have a tensor for each expert, but this family stacks its experts";
        model.layer_weights(0).any(is_stacked).then(|| cause.into())
    })
}

pub fn files(
    artifact: &Artifact,
    packing: Packing,
    model: &Description,
    mut config: Map<String, Value>,
) -> Vec<File> {
    let (scheme, mut tensors, mut floats) = (artifact.scheme, Vec::new(), Vec::new());
    for (place, matrix) in modules(artifact, model) {
        let (role, module) = (matrix[0].role, place.tensor.trim_end_matches(".weight").to_owned());
        match (scheme.form(role), packing) {
            (None, _) => {
                floats.extend((role == Role::Head || role.part() == Some(Part::Router)).then_some(module));
                tensors.push(
                    Tensor::shifted(place.tensor, scheme.dtype, matrix, place.offset).reshaped(place.shape),
                );
            }
            (Some(plain), Packing::CompressedTensors) => {
                tensors.extend(compressed(&module, matrix, plain, scheme))
            }
            (Some(plain), _) => tensors.extend(by_columns(&module, matrix, plain, packing)),
        }
    }
    for layer in (0..model.layers).filter(|_| scheme.kv_cache.is_some()) {
        for (field, part) in [("k_scale", Part::Key), ("v_scale", Part::Value)] {
            let name = format!("model.layers.{layer}.self_attn.{field}");
            tensors.push(Tensor::filled(name, (Float::Float32, vec![1]), move |all| {
                all.cache_scale(layer, &[part])
            }));
        }
    }
    floats.extend(artifact.split.shares_head.then(|| "lm_head".into()));
    config.extend(settings(scheme, packing, floats).map(|all| ("quantization_config".into(), all)));
    [File::json(CONFIG, config.into())].into_iter().chain(in_files(tensors)).collect()
}

/// Each stored tensor, with the roles that lie in it.
fn modules(artifact: &Artifact, model: &Description) -> Vec<(Place, Shares)> {
    let (mut all, mut known) = (Vec::<(Place, Vec<(usize, Share)>)>::new(), HashMap::new());
    for share in artifact.split.ranks().flat_map(|rank| artifact.split.shares(model, rank)) {
        let place = model.place(share.role);
        let (first_row, index) = (place.first_row, *known.entry(place.tensor.clone()).or_insert(all.len()));
        all.extend((index == all.len()).then_some((place, Vec::new())));
        all[index].1.push((first_row, share));
    }
    let in_order = |(place, mut shares): (Place, Vec<(usize, Share)>)| {
        shares.sort_by_key(|(first_row, _)| *first_row);
        (place, shares.into_iter().map(|(_, share)| share).collect())
    };
    all.into_iter().map(in_order).collect()
}

fn compressed(module: &str, matrix: Shares, plain: Plain, scheme: Scheme) -> Vec<Tensor> {
    let (role, rows, columns, bits) = (matrix[0].role, rows(&matrix), matrix[0].columns.len(), plain.bits());
    let (name, groups, one) =
        (|field| format!("{module}.{field}"), columns / plain.group(columns), || vec![matrix.clone()]);
    if let Some(activations) = scheme.activations {
        let shape = vec![rows, columns];
        let weight = match plain.numbers {
            Numbers::Fp8 => Tensor::packed(name("weight"), (Dtype::F8_E4M3, shape), one(), |all| all.codes),
            _ => Tensor::packed(name("weight"), (Dtype::I8, shape), one(), |all| signed(&all.codes, 8)),
        };
        let shape = if plain.span == Span::Channel { vec![rows, 1] } else { vec![1] };
        let count = shape[0];
        let scales = Tensor::scales(name("weight_scale"), (Float::Float32, shape), one(), move |_, all| {
            all.scales[..count].into()
        });
        let input =
            Tensor::filled(name("input_scale"), (Float::Float32, vec![1]), move |all| all.input_scale(role));
        return [weight, scales].into_iter().chain((!activations.per_token).then_some(input)).collect();
    }
    let pack = move |all: Codes| word_bytes(words(&all.codes, bits));
    let sizes = move || [rows, columns].map(|size| (size as u64).to_le_bytes()).concat();
    let zeros = move |all: Codes| {
        word_bytes(transpose(&words(&transpose(&all.zeros, groups), bits), rows * bits / 32))
    };
    let zeros =
        Tensor::packed(name("weight_zero_point"), (Dtype::I32, vec![rows * bits / 32, groups]), one(), zeros);
    [
        Tensor::packed(name("weight_packed"), (Dtype::I32, vec![rows, columns * bits / 32]), one(), pack),
        Tensor::scales(name("weight_scale"), (scheme.dtype, vec![rows, groups]), one(), |_, all| all.scales),
        Tensor::constant(name("weight_shape"), (Dtype::I64, vec![2]), sizes),
    ]
    .into_iter()
    .chain((!plain.symmetric).then_some(zeros))
    .collect()
}

/// AWQ and GPTQ keep a matrix as inputs by outputs.
fn by_columns(module: &str, matrix: Shares, plain: Plain, packing: Packing) -> Vec<Tensor> {
    let (rows, columns, bits) = (rows(&matrix), matrix[0].columns.len(), plain.bits());
    let (name, size, one) =
        (|field| format!("{module}.{field}"), plain.group(columns), || vec![matrix.clone()]);
    let (groups, height) = (columns / size, rows * bits / 32);
    let scales =
        Tensor::scales(name("scales"), (Float::Float16, vec![groups, rows]), one(), move |_, all| {
            transpose(&all.scales, groups)
        });
    if packing == Packing::Awq {
        let pack = |codes: &[u8], width| {
            let fields = transpose(codes, width);
            let fields: Vec<u8> =
                fields.chunks(8).flat_map(|word| AWQ_ORDER.map(|output| word[output])).collect();
            word_bytes(words(&fields, 4))
        };
        return vec![
            Tensor::packed(name("qweight"), (Dtype::I32, vec![columns, height]), one(), move |all| {
                pack(&all.codes, columns)
            }),
            Tensor::packed(name("qzeros"), (Dtype::I32, vec![groups, height]), one(), move |all| {
                pack(&all.zeros, groups)
            }),
            scales,
        ];
    }
    let pack = move |all: Codes| word_bytes(transpose(&words(&all.codes, bits), columns * bits / 32));
    // The first version stores each zero point less one, which only a symmetric one can always be.
    let zeros = move |all: Codes| {
        let zeros: Vec<u8> = all.zeros.iter().map(|zero| zero - u8::from(plain.symmetric)).collect();
        word_bytes(words(&transpose(&zeros, groups), bits))
    };
    let order = move || word_bytes((0..columns).map(|column| (column / size) as u32).collect());
    vec![
        Tensor::packed(name("qweight"), (Dtype::I32, vec![columns * bits / 32, rows]), one(), pack),
        Tensor::packed(name("qzeros"), (Dtype::I32, vec![groups, height]), one(), zeros),
        scales,
        Tensor::constant(name("g_idx"), (Dtype::I32, vec![columns]), order),
    ]
}

/// `floats` are the linear modules that stay as they are.
fn settings(scheme: Scheme, packing: Packing, floats: Vec<String>) -> Option<Value> {
    let size = |plain: Plain| if let Span::Group(size) = plain.span { Some(size as i64) } else { None };
    let arguments = |numbers: Numbers, strategy: &str, dynamic: bool| {
        let (kind, bits) = (
            if numbers == Numbers::Fp8 { "float" } else { "int" },
            if numbers == Numbers::Int4 { 4 } else { 8 },
        );
        json!({ "type": kind, "num_bits": bits, "strategy": strategy, "symmetric": true, "dynamic": dynamic })
    };
    let (format, groups) = match (scheme.weights, packing) {
        (None, _) => (scheme.kv_cache.map(|_| "dense")?, json!({})),
        (Some(plain), Packing::Awq) => {
            return Some(json!({
                "quant_method": "awq", "version": "gemm", "bits": 4, "group_size": size(plain).unwrap_or(-1),
                "zero_point": true, "modules_to_not_convert": floats,
            }));
        }
        (Some(plain), Packing::Gptq) => {
            return Some(json!({
                "quant_method": "gptq", "checkpoint_format": if plain.symmetric { "gptq" } else { "gptq_v2" },
                "bits": plain.bits(), "group_size": size(plain).unwrap_or(-1), "sym": plain.symmetric,
                "desc_act": false, "lm_head": scheme.head,
            }));
        }
        (Some(plain), Packing::CompressedTensors) => {
            let strategy = match plain.span {
                Span::Group(_) => "group",
                Span::Channel => "channel",
                Span::Tensor | Span::Fused => "tensor",
            };
            let mut weights = arguments(plain.numbers, strategy, false);
            (weights["symmetric"], weights["group_size"]) = (plain.symmetric.into(), size(plain).into());
            let inputs = scheme.activations.map(|all| {
                arguments(all.numbers, if all.per_token { "token" } else { "tensor" }, all.per_token)
            });
            let format = match (plain.numbers, &inputs) {
                (Numbers::Fp8, _) => "float-quantized",
                (_, Some(_)) => "int-quantized",
                (_, None) => "pack-quantized",
            };
            let targets: Vec<_> =
                ["Linear"].into_iter().chain(scheme.head.then_some("re:.*lm_head$")).collect();
            let group = json!({ "targets": targets, "format": format, "weights": weights, "input_activations": inputs });
            (format, json!({ "group_0": group }))
        }
    };
    Some(json!({
        "quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed",
        "config_groups": groups, "ignore": floats,
        "kv_cache_scheme": scheme.kv_cache.map(|numbers| arguments(numbers, "tensor", false)),
    }))
}

fn in_files(tensors: Vec<Tensor>) -> Vec<File> {
    let (mut groups, mut size, mut total) = (Vec::<Vec<Tensor>>::new(), MAX_FILE_BYTES, 0);
    let module = |tensor: &Tensor| tensor.name.rsplit_once('.').map(|(module, _)| module.to_owned());
    for tensor in tensors {
        // Some loaders need a module's tensors in one file.
        let goes_on =
            groups.last().and_then(|group| group.last()).is_some_and(|last| module(last) == module(&tensor));
        if size + tensor.bytes() > MAX_FILE_BYTES && !goes_on {
            groups.push(Vec::new());
            size = 0;
        }
        (size, total) = (size + tensor.bytes(), total + tensor.bytes());
        groups.last_mut().expect("the first tensor starts a file").push(tensor);
    }
    let (count, mut places) = (groups.len(), Map::new());
    let files = groups.into_iter().zip(1..).map(|(group, number)| {
        let name = if count == 1 {
            SINGLE_WEIGHTS.into()
        } else {
            format!("model-{number:05}-of-{count:05}.safetensors")
        };
        places.extend(group.iter().map(|tensor| (tensor.name.clone(), json!(name))));
        File::safetensors(name, group)
    });
    let mut files: Vec<File> = files.collect();
    let index = json!({ "metadata": { "total_size": total }, "weight_map": places });
    files.extend((count > 1).then(|| File::json(INDEX, index)));
    files
}
