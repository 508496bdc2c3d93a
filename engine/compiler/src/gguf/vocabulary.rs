//! The tokenizer's keys, so that stock llama.cpp splits text as the model does.

use std::collections::{HashMap, HashSet};

use base64::Engine;
use enginery_model::files::TOKENIZER;
use enginery_model::text::{
    Alphabet, KIMI_SPLIT, LLAMA3_SPLIT, Merge, PieceKind, TEKKEN_SPLIT, TextProcessor, Tokenizer,
    TokenizerRules, require_bytes,
};
use enginery_model::{Description, Problem};
use serde_json::Value;

use super::header::Metadata;

const QWEN_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const O200K_SPLIT: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// DeepSeek V3 splits at numbers, at Chinese and Japanese characters, and then into words.
const DEEPSEEK_NUMBERS: &str = r"\p{N}{1,3}";
const DEEPSEEK_CJK: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";
const DEEPSEEK_WORDS: &str = "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+";
/// LFM2.5's spelling of [`LLAMA3_SPLIT`], which splits every text alike.
const LFM_SPLIT: &str = r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s";
const BLOOM_SPLIT: &str = r" ?[^(\s|[.,!?…。，、।۔،])]+";

// llama.cpp's token types.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

pub fn describe(model: &Description, text: &TextProcessor, metadata: &mut Metadata) -> Result<(), Problem> {
    let tokenizer = &text.tokenizer;
    if tokenizer.size() > model.vocabulary {
        return Err(Problem::new(
            format!(
                "the tokenizer has {} tokens, but the embedding {} rows",
                tokenizer.size(),
                model.vocabulary
            ),
            "check that the tokenizer belongs to these weights",
        ));
    }
    let (tokens, types) = token_list(tokenizer, model.vocabulary);
    describe_algorithm(tokenizer, &tokens, metadata)?;
    metadata.set("tokenizer.ggml.tokens", tokens);
    metadata.set("tokenizer.ggml.token_type", types);

    describe_special_tokens(model, text, metadata);
    if let Some(template) = &text.template {
        metadata.set("tokenizer.chat_template", template.source.as_str());
    }
    Ok(())
}

/// The spelling and the type of each of the embedding's rows. Rows without a usable token become padding.
fn token_list(tokenizer: &Tokenizer, rows: usize) -> (Vec<String>, Vec<i32>) {
    let mut spellings = HashSet::new();
    (0..rows as u32)
        .map(|id| {
            let token = tokenizer.piece(id).map(|piece| match piece.kind {
                // llama.cpp marks the piece that starts a word with `▁`, whereas WordPiece marks the later pieces with
                // `##`.
                PieceKind::Normal if tokenizer.alphabet == Alphabet::WordPiece => {
                    (String::from_utf8_lossy(&piece.bytes).replace(' ', "▁"), NORMAL)
                }
                PieceKind::Normal => (piece.spelling.clone(), NORMAL),
                PieceKind::Byte => (piece.spelling.clone(), BYTE),
                PieceKind::Added => (String::from_utf8_lossy(&piece.bytes).into(), USER_DEFINED),
                PieceKind::Special => (piece.spelling.clone(), CONTROL),
            });
            // llama.cpp reads a spelling only up to its first NUL, and aborts if two tokens then have the same
            // spelling.
            let mut is_new = |spelling: &str| match spelling.split('\0').next() {
                None | Some("") => true,
                Some(read) => spellings.insert(read.to_owned()),
            };
            token.filter(|(spelling, _)| is_new(spelling)).unwrap_or_else(|| (format!("[PAD{id}]"), UNUSED))
        })
        .unzip()
}

fn describe_special_tokens(model: &Description, text: &TextProcessor, metadata: &mut Metadata) {
    let tokenizer = &text.tokenizer;
    let named = [
        ("bos", tokenizer.prefix().first().copied().or(tokenizer.named_id("bos_token"))),
        ("unknown", tokenizer.named_id("unk_token")),
        ("padding", tokenizer.named_id("pad_token")),
    ];
    let last = if model.embedding.is_some() { tokenizer.suffix().last().copied() } else { None };
    let ends = last.map_or(text.ends.tokens_to_store(), |last| vec![last]);
    let ends = ["eos", "eot", "eom"].into_iter().zip(ends.into_iter().map(Some));
    // llama.cpp misspells "separator" in its key.
    for (name, id) in named.into_iter().chain(ends).chain([("seperator", last)]) {
        if let Some(id) = id.filter(|id| (*id as usize) < model.vocabulary) {
            metadata.set(&format!("tokenizer.ggml.{name}_token_id"), id);
        }
    }
    // llama.cpp cannot start a prompt with two tokens, as GLM does. Its chat template writes them.
    metadata.set("tokenizer.ggml.add_bos_token", tokenizer.prefix().len() == 1);
    metadata.set("tokenizer.ggml.add_eos_token", last.is_some());
}

/// Writes the keys that say how text is split. llama.cpp knows splitting rules only by name, so the tokenizer's rules
/// must match one of those exactly.
fn describe_algorithm(
    tokenizer: &Tokenizer,
    tokens: &[String],
    metadata: &mut Metadata,
) -> Result<(), Problem> {
    let TokenizerRules { normalizer, pre_tokenizer, merges, scores, subword_prefix } = tokenizer.rules();
    let mut steps = Vec::new();
    name_steps(&normalizer, &mut steps);
    name_steps(&pre_tokenizer, &mut steps);
    let steps: Vec<&str> = steps.iter().map(String::as_str).collect();
    let unknown = || {
        Problem::new(
            format!("{TOKENIZER}: llama.cpp has no equal of this tokenizer ({})", steps.join(", ")),
            "those of the families in docs/models.md are supported; otherwise name a ready GGUF in `model.file`",
        )
    };
    let merges = merges.as_ref().map(|merges| merges.iter()).ok_or_else(unknown);
    match tokenizer.alphabet {
        Alphabet::ByteLevel => {
            let name = match steps.as_slice() {
                ["words and bytes"] => "gpt-2",
                ["NFC", "words and bytes"] => "modern-bert",
                ["single digits", "words and bytes"] => "smollm",
                [LLAMA3_SPLIT | LFM_SPLIT, "bytes"] => "llama-bpe",
                ["matches of", LLAMA3_SPLIT, "bytes"] => "dbrx",
                [O200K_SPLIT, "bytes"] | ["matches of", O200K_SPLIT, "bytes"] => "gpt-4o",
                [QWEN_SPLIT, "bytes"] | ["NFC", QWEN_SPLIT, "bytes"] => "qwen2",
                [QWEN35_SPLIT, "bytes"] | ["NFC", QWEN35_SPLIT, "bytes"] => "qwen35",
                [TEKKEN_SPLIT, "bytes"] => "tekken",
                [DEEPSEEK_NUMBERS, DEEPSEEK_CJK, DEEPSEEK_WORDS, "bytes"] => "deepseek-v3",
                [KIMI_SPLIT, "bytes"] => "kimi-k2",
                [BLOOM_SPLIT, "bytes"] => "bloom",
                _ => return Err(unknown()),
            };
            metadata.set("tokenizer.ggml.model", "gpt2");
            metadata.set("tokenizer.ggml.pre", name);
            metadata.set(
                "tokenizer.ggml.merges",
                merges?.map(|Merge { left, right }| format!("{left} {right}")).collect::<Vec<_>>(),
            );
        }
        Alphabet::SentencePiece => {
            let space_prefix = match steps.as_slice() {
                ["leading space", "spaces"] => true,
                ["spaces"] | ["spaces", "split at spaces"] => false,
                _ => return Err(unknown()),
            };
            require_bytes(tokens.iter().map(String::as_str))?;
            // llama.cpp merges the pair with the best score first.
            let mut scores = HashMap::new();
            for (rank, Merge { left, right }) in merges?.enumerate() {
                scores.entry(format!("{left}{right}")).or_insert(-(rank as f32));
            }
            let scores = tokens.iter().map(|token| scores.get(token).copied().unwrap_or(-1e9));
            metadata.set("tokenizer.ggml.model", "llama");
            metadata.set("tokenizer.ggml.pre", "default");
            metadata.set("tokenizer.ggml.scores", scores.collect::<Vec<_>>());
            metadata.set("tokenizer.ggml.add_space_prefix", space_prefix);
        }
        Alphabet::WordPiece => {
            if subword_prefix.as_deref() != Some("##") || steps != ["BertNormalizer", "BertPreTokenizer"] {
                return Err(unknown());
            }
            let lowercases = normalizer["lowercase"] == true;
            metadata.set("tokenizer.ggml.model", "bert");
            metadata.set("tokenizer.ggml.pre", "default");
            metadata.set("tokenizer.ggml.normalizer.lowercase", lowercases);
            metadata.set(
                "tokenizer.ggml.normalizer.strip_accents",
                normalizer["strip_accents"].as_bool().unwrap_or(lowercases),
            );
        }
        Alphabet::Unigram => {
            let known = ["Precompiled", "WhitespaceSplit", "Strip", "single spaces", "words"];
            if steps.last() != Some(&"words") || !steps.iter().all(|step| known.contains(step)) {
                return Err(unknown());
            }
            let scores = (0..tokens.len()).map(|id| scores.get(id).copied().unwrap_or(-1e4) as f32);
            let normalizers = normalizer["normalizers"].as_array().into_iter().flatten();
            let table =
                normalizers.chain([&normalizer]).find_map(|step| step["precompiled_charsmap"].as_str());
            metadata.set("tokenizer.ggml.model", "t5");
            metadata.set("tokenizer.ggml.pre", "default");
            metadata.set("tokenizer.ggml.scores", scores.collect::<Vec<_>>());
            metadata.set("tokenizer.ggml.add_space_prefix", true);
            metadata.set(
                "tokenizer.ggml.remove_extra_whitespaces",
                steps.contains(&"WhitespaceSplit") || steps.contains(&"single spaces"),
            );
            if let Some(table) =
                table.and_then(|table| base64::engine::general_purpose::STANDARD.decode(table).ok())
            {
                metadata.set("tokenizer.ggml.precompiled_charsmap", table);
            }
        }
    }
    Ok(())
}

/// Appends a short name for each step that is known exactly. Any other step appears as its JSON, which matches no rule.
fn name_steps(step: &Value, steps: &mut Vec<String>) {
    let names: &[&str] = match step["type"].as_str() {
        None => &[],
        Some("Sequence") => {
            let inner = step["normalizers"].as_array().or(step["pretokenizers"].as_array());
            return inner.into_iter().flatten().for_each(|step| name_steps(step, steps));
        }
        Some("ByteLevel") if step["add_prefix_space"] == false => {
            if step["use_regex"] == true {
                &["words and bytes"]
            } else {
                &["bytes"]
            }
        }
        Some("Digits") if step["individual_digits"] == true => &["single digits"],
        Some("Split") if step["behavior"] == "Isolated" && step["invert"] == false => {
            &[step["pattern"]["Regex"].as_str().unwrap_or("a fixed separator")]
        }
        Some("Split") if step["behavior"] == "Removed" && step["invert"] == true => {
            &["matches of", step["pattern"]["Regex"].as_str().unwrap_or("a fixed separator")]
        }
        Some("Prepend") if step["prepend"] == "▁" => &["leading space"],
        Some("Replace") if step["pattern"]["String"] == " " && step["content"] == "▁" => &["spaces"],
        Some("Metaspace") if step["replacement"] == "▁" && step["split"] == false => {
            if step["prepend_scheme"] == "never" { &["spaces"] } else { &["leading space", "spaces"] }
        }
        Some("Metaspace") if step["replacement"] == "▁" && step["prepend_scheme"] != "never" => &["words"],
        Some("Replace") if step["pattern"]["Regex"] == " {2,}" => &["single spaces"],
        Some("Split") if step["pattern"]["String"] == " " => &["split at spaces"],
        Some(
            name @ ("NFC" | "BertNormalizer" | "BertPreTokenizer" | "Precompiled" | "WhitespaceSplit"
            | "Strip"),
        ) => &[name],
        Some(_) => return steps.push(step.to_string()),
    };
    steps.extend(names.iter().map(|name| name.to_string()));
}
