//! Holds attention to a plain softmax in 64-bit floats, on the cache as ggml decodes it.

use half::f16;
use llama_cpp_sys_2 as sys;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::{Attention, CacheFormat, Strided, compute};
use crate::InstructionSet;
use crate::threads::run_on_threads;

/// Keys or values: their bytes, and the numbers that those stand for.
struct Cached {
    bytes: Vec<u8>,
    numbers: Vec<f32>,
}

impl Cached {
    fn random(format: CacheFormat, count: usize, random: &mut StdRng) -> Self {
        let kind = match format {
            CacheFormat::F16 => sys::GGML_TYPE_F16,
            CacheFormat::Q8_0 => sys::GGML_TYPE_Q8_0,
            CacheFormat::Q4_0 => sys::GGML_TYPE_Q4_0,
        };
        let mut numbers: Vec<f32> = (0..count).map(|_| random.random_range(-2.0..2.0)).collect();
        // SAFETY: Both arrays have `count` numbers.
        unsafe {
            let traits = &*sys::ggml_get_type_traits(kind);
            let mut bytes = vec![0_u8; sys::ggml_row_size(kind, count as i64)];
            traits.from_float_ref.unwrap()(numbers.as_ptr(), bytes.as_mut_ptr().cast(), count as i64);
            traits.to_float.unwrap()(bytes.as_ptr().cast(), numbers.as_mut_ptr(), count as i64);
            Self { bytes, numbers }
        }
    }
}

fn strided<T>(items: &[T], positions: usize, heads: usize) -> Strided {
    let position_stride = size_of_val(items) / positions;
    Strided { start: items.as_ptr().cast(), position_stride, head_stride: position_stride / heads }
}

/// The mask of sequences whose cells are mixed in one cache. It may have a window, biases and a token that sees nothing.
fn random_mask(tokens: usize, cells: usize, random: &mut StdRng) -> Vec<f16> {
    let sequences = *[1, 1, 2, tokens].choose(random).unwrap();
    let window = *[usize::MAX, usize::MAX, 40].choose(random).unwrap();
    let has_biases = random.random_bool(0.2);
    let blind_token = random.random_range(0..4 * tokens);
    let owners: Vec<usize> = (0..cells).map(|_| random.random_range(0..sequences)).collect();
    let mut mask = vec![f16::NEG_INFINITY; tokens * cells];
    for token in (0..tokens).filter(|token| *token != blind_token) {
        let end = (cells + token + 1).saturating_sub(tokens);
        for cell in
            (end.saturating_sub(window)..end).filter(|cell| owners[*cell] == token * sequences / tokens)
        {
            mask[token * cells + cell] =
                f16::from_f32(if has_biases { random.random_range(-3.0..1.0) } else { 0.0 });
        }
    }
    mask
}

struct Case {
    attention: Attention,
    queries: Vec<f32>,
    keys: Cached,
    values: Cached,
    mask: Option<Vec<f16>>,
    sinks: Option<Vec<f32>>,
}

impl Case {
    fn random(random: &mut StdRng) -> Self {
        let format = *[CacheFormat::F16, CacheFormat::F16, CacheFormat::Q8_0, CacheFormat::Q4_0]
            .choose(random)
            .unwrap();
        let widths: &[usize] = if matches!(format, CacheFormat::F16) { &[16, 64, 80] } else { &[32, 96] };
        let key_width = *widths.choose(random).unwrap();
        let value_width = *widths.choose(random).unwrap();
        let tokens = *[1, 1, 2, 3, 5, 8, 17, 33, 70, 150].choose(random).unwrap();
        let cells = *[1, 3, 31, 32, 47, 65, 130, 256].choose(random).unwrap();
        let kv_heads = random.random_range(1..=3);
        let heads = kv_heads * *[1, 1, 2, 3, 7].choose(random).unwrap();
        // With large queries, most weights are zero.
        let largest = *[0.0, 1.0, 1.0, 30.0].choose(random).unwrap();
        let queries: Vec<f32> =
            (0..tokens * heads * key_width).map(|_| largest * random.random_range(-1.0..1.0)).collect();
        let keys = Cached::random(format, cells * kv_heads * key_width, random);
        let values = Cached::random(format, cells * kv_heads * value_width, random);
        let mask = random.random_bool(0.9).then(|| random_mask(tokens, cells, random));
        let sinks: Option<Vec<f32>> =
            random.random_bool(0.3).then(|| (0..heads).map(|_| random.random_range(-5.0..5.0)).collect());
        let attention = Attention {
            tokens,
            cells,
            heads,
            kv_heads,
            key_width,
            value_width,
            queries: strided(&queries, tokens, heads),
            keys: strided(&keys.bytes, cells, kv_heads),
            values: strided(&values.bytes, cells, kv_heads),
            format,
            mask: mask.as_ref().map(|mask| strided(mask, tokens, 1)),
            sinks: sinks.as_ref().map(|sinks| sinks.as_ptr()),
            scale: (key_width as f32).powf(-0.5),
            soft_cap: *[0.0, 0.0, 2.0, 50.0].choose(random).unwrap(),
            output: std::ptr::null_mut(),
        };
        Self { attention, queries, keys, values, mask, sinks }
    }

    fn compute(&self, set: InstructionSet, threads: usize) -> Vec<f32> {
        let Attention { tokens, heads, value_width, .. } = self.attention;
        let mut results = vec![f32::NAN; tokens * heads * value_width];
        let attention = Attention { output: results.as_mut_ptr(), ..self.attention };
        // SAFETY: The set is available, and all sizes are as the attention says.
        run_on_threads(threads, |thread| unsafe { compute(&[attention], set, thread) });
        results
    }

    fn expected(&self, token: usize, head: usize) -> Vec<f64> {
        let Attention { cells, heads, kv_heads, key_width, value_width, scale, soft_cap, .. } =
            self.attention;
        let row = |cell: usize| cell * kv_heads + head / (heads / kv_heads);
        let query = &self.queries[(token * heads + head) * key_width..][..key_width];
        let score = |cell: usize| {
            let key = &self.keys.numbers[row(cell) * key_width..];
            let product: f64 = query.iter().zip(key).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum();
            let cap = f64::from(soft_cap);
            let scaled = product * f64::from(scale);
            let bias = self.mask.as_ref().map_or(0.0, |mask| mask[token * cells + cell].to_f64());
            bias + if cap == 0.0 { scaled } else { cap * (scaled / cap).tanh() }
        };
        let mut scores: Vec<f64> = (0..cells).map(score).collect();
        scores.extend(self.sinks.as_ref().map(|sinks| f64::from(sinks[head])));
        let largest = scores.iter().copied().fold(-1e300, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
        let sum = weights.iter().sum::<f64>().max(1e-300);
        let value =
            |cell: usize, column: usize| f64::from(self.values.numbers[row(cell) * value_width + column]);
        (0..value_width)
            .map(|column| (0..cells).map(|cell| weights[cell] * value(cell, column) / sum).sum())
            .collect()
    }
}

#[test]
fn attention_is_the_plain_softmax_for_any_shape_mask_and_number_of_threads() {
    let mut random = StdRng::seed_from_u64(28);
    for number in 0..300 {
        let case = Case::random(&mut random);
        let Attention { tokens, heads, .. } = case.attention;
        let expected: Vec<f64> =
            (0..tokens * heads).flat_map(|row| case.expected(row / heads, row % heads)).collect();
        for set in InstructionSet::available() {
            let results = case.compute(set, 1);
            for (result, expected) in results.iter().zip(&expected) {
                assert!(
                    (f64::from(*result) - expected).abs() < 1e-4,
                    "case {number}, {set:?}: {result} is not {expected}"
                );
            }
            assert_eq!(case.compute(set, 2 + number % 3), results, "case {number}, {set:?}");
        }
    }
}

#[test]
fn a_query_that_is_not_a_number_spoils_only_its_own_result() {
    let mut random = StdRng::seed_from_u64(28);
    for _ in 0..40 {
        let mut case = Case::random(&mut random);
        case.attention.mask = None;
        case.queries[0] = f32::NAN;
        for set in InstructionSet::available() {
            let results = case.compute(set, 2);
            let (spoilt, others) = results.split_at(case.attention.value_width);
            assert!(
                spoilt.iter().all(|result| result.is_nan()) && others.iter().all(|result| result.is_finite())
            );
        }
    }
}
