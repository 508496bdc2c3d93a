//! Tests of the quantizers. ggml decodes what we encode, and our error must not exceed that of its own quantizers.

use enginery_reference::{Matrix, NumberType, matmul_transposed, second_moments};
use enginery_runtime::ggml;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::Format;

const QUANTIZED: [Format; 11] = [
    Format::Q8_0,
    Format::Q6K,
    Format::Q5K,
    Format::Q5_0,
    Format::Q4K,
    Format::Q4_1,
    Format::Q4_0,
    Format::Iq4Nl,
    Format::Iq4Xs,
    Format::Mxfp4,
    Format::Q3K,
];

fn encoded(format: Format, weights: &[f32]) -> Vec<u8> {
    let mut out = vec![0; format.bytes(weights.len())];
    encode(format, weights, &mut out).unwrap();
    out
}

fn decoded(format: Format, bytes: &[u8], count: usize) -> Vec<f32> {
    let mut out = vec![f32::NAN; count];
    ggml::GgmlType::new(format.ggml_type()).unwrap().decode(bytes, &mut out);
    out
}

fn error_norm(format: Format, bytes: &[u8], weights: &[f32]) -> f64 {
    let decoded = decoded(format, bytes, weights.len());
    decoded.iter().zip(weights).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
}

/// Seeded weights of several distributions, each with its name.
fn samples() -> Vec<(&'static str, Vec<f32>)> {
    let mut rng = StdRng::seed_from_u64(7);
    // An odd number of K-blocks leaves the last tile half empty.
    let mut sample = |shape: &dyn Fn(f32, f32) -> f32| -> Vec<f32> {
        let mut normal = || (0..12).map(|_| rng.random::<f32>()).sum::<f32>() - 6.0;
        (0..256 * 129).map(|_| shape(normal(), normal())).collect()
    };
    vec![
        ("normal", sample(&|a, _| 0.02 * a)),
        ("heavy tails", sample(&|a, b| 0.02 * a * b.exp())),
        ("outliers", sample(&|a, b| if b > 2.5 { 30.0 * a } else { a })),
        ("uniform", sample(&|a, _| (a * 100.0).fract())),
        ("positive", sample(&|a, _| 1.0 + 0.2 * a)),
        ("negative", sample(&|a, _| -1.0 + 0.2 * a)),
        ("sparse", sample(&|a, b| if b > 0.0 { a } else { 0.0 })),
        ("small", sample(&|a, _| 2e-4 * a)),
        ("large", sample(&|a, _| 5e3 * a)),
    ]
}

fn normal_weights() -> Vec<f32> {
    samples().swap_remove(0).1
}

fn heavy_tailed_weights() -> Vec<f32> {
    samples().swap_remove(1).1
}

#[test]
fn the_error_is_no_larger_than_ggmls_own() {
    let mut worse = Vec::new();
    for (kind, weights) in samples() {
        for format in QUANTIZED {
            let ggml_bytes = ggml::GgmlType::new(format.ggml_type()).unwrap().encode(&weights);
            let ratio = error_norm(format, &encoded(format, &weights), &weights)
                / error_norm(format, &ggml_bytes, &weights);
            println!("{kind:12} {:7} {ratio:.3}", format.to_string());
            if ratio.is_nan() || ratio > 1.0 {
                worse.push((kind, format, ratio));
            }
        }
    }
    assert_eq!(worse, []);
}

/// A checkpoint that was widened from MXFP4 to floats has such weights.
#[test]
fn weights_that_mxfp4_holds_are_encoded_exactly() {
    for (kind, weights) in samples() {
        let ggml_bytes = ggml::GgmlType::new(Format::Mxfp4.ggml_type()).unwrap().encode(&weights);
        let widened = decoded(Format::Mxfp4, &ggml_bytes, weights.len());
        assert_eq!(error_norm(Format::Mxfp4, &encoded(Format::Mxfp4, &widened), &widened), 0.0, "{kind}");
    }
}

#[test]
fn floats_are_the_bytes_that_ggml_writes() {
    for format in [Format::F32, Format::F16, Format::Bf16] {
        let weights = &heavy_tailed_weights();
        assert!(encoded(format, weights) == ggml::GgmlType::new(format.ggml_type()).unwrap().encode(weights));
    }
}

#[test]
fn empty_and_vanishing_blocks_decode_to_zeros() {
    for format in QUANTIZED {
        for value in [0.0, 1e-30, -1e-30, 1e-42] {
            let out = decoded(format, &encoded(format, &[value; 256]), 256);
            assert!(out.iter().all(|x| *x == 0.0), "{format} {value}: {:?}", &out[..4]);
        }
    }
}

#[test]
fn constant_blocks_keep_their_value_up_to_the_largest() {
    for format in QUANTIZED {
        for value in [0.5, -3.0, 65504.0, -65504.0] {
            let out = decoded(format, &encoded(format, &[value; 256]), 256);
            assert!(out.iter().all(|x| (x / value - 1.0).abs() < 0.01), "{format} {value}: {:?}", &out[..4]);
        }
    }
}

#[test]
fn what_a_type_cannot_hold_is_refused() {
    for format in QUANTIZED.into_iter().chain([Format::F16, Format::Bf16, Format::F32]) {
        let wide = matches!(format, Format::Bf16 | Format::F32);
        for (value, fits) in [(f32::NAN, false), (f32::NEG_INFINITY, false), (131_072.0, wide)] {
            let mut weights = [0.1; 256];
            weights[200] = value;
            let result = encode(format, &weights, &mut vec![0; format.bytes(256)]);
            assert_eq!(result.is_ok(), fits, "{format} {value}");
        }
    }
}

#[test]
fn a_block_does_not_depend_on_its_neighbours() {
    let weights = &heavy_tailed_weights()[..256 * 5];
    for format in QUANTIZED {
        let apart: Vec<u8> =
            weights.chunks(format.block_weights()).flat_map(|block| encoded(format, block)).collect();
        assert!(apart == encoded(format, weights), "{format}");
    }
}

/// Makes inputs whose columns are mixtures of a few sources, as a layer's are.
fn correlated_inputs(columns: usize) -> Matrix {
    const SOURCES: usize = 10;
    let normal = normal_weights();
    let tokens = 900.max(3 * columns);
    let sources = Matrix { values: normal[..tokens * SOURCES].to_vec(), columns: SOURCES };
    let mixture = Matrix { values: normal[9000..][..columns * SOURCES].to_vec(), columns: SOURCES };
    let mut rng = StdRng::seed_from_u64(1);
    let mut inputs = matmul_transposed(&sources, &mixture).scaled(1000.0);
    for value in &mut inputs.values {
        *value += rng.random::<f32>() - 0.5;
    }
    inputs
}

fn normal_matrix(rows: usize, columns: usize) -> Matrix {
    Matrix { values: normal_weights()[..rows * columns].to_vec(), columns }
}

fn hessian(inputs: &Matrix) -> Matrix {
    second_moments(inputs, inputs, &vec![1.0; inputs.rows()])
}

/// The metric of these inputs, with a damping of one.
fn damped_metric(inputs: &Matrix) -> ErrorMetric {
    ErrorMetric::from_hessian(&hessian(inputs), &vec![1.0; inputs.columns])
}

fn all_forms() -> Vec<QuantTarget> {
    let mut forms = Vec::from(QUANTIZED.map(QuantTarget::from));
    for span in [Granularity::Group(128), Granularity::Channel, Granularity::Tensor] {
        for numbers in [NumberType::Int4, NumberType::Int8, NumberType::Fp8] {
            let symmetric = PlainQuant { numbers, granularity: span, symmetric: true };
            let mut variants = vec![symmetric];
            if numbers != NumberType::Fp8 && span != Granularity::Tensor {
                variants.push(PlainQuant { symmetric: false, ..symmetric });
            }
            for plain in variants {
                forms.push(QuantTarget {
                    format: plain.ggml_format().unwrap_or(Format::F32),
                    plain: Some(plain),
                });
            }
        }
    }
    forms
}

fn decode_e4m3(code: u8) -> f32 {
    let exponent = i32::from(code >> 3 & 15);
    let fraction = f32::from(code & 7) / 8.0;
    let magnitude = (fraction + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - 7);
    if code >= 128 { -magnitude } else { magnitude }
}

/// Decodes the bytes of `matrix`. ggml does that, unless they are unpacked codes.
fn read_back(form: QuantTarget, bytes: &[u8], matrix: &Matrix) -> Vec<f32> {
    let Some(plain) = form.stored_as_codes() else { return decoded(form.format, bytes, matrix.values.len()) };
    let columns = matrix.columns;
    let codes = Codes::from_stored_rows(plain, bytes, columns, 0..columns);
    let weight = |(index, &code): (usize, &u8)| {
        let group = index / columns * codes.groups_per_row + index % columns / plain.group_size(columns);
        let level = match plain.numbers {
            NumberType::Fp8 => decode_e4m3(code),
            _ => f32::from(code) - f32::from(codes.zero_points[group]),
        };
        codes.scales[group] * level
    };
    codes.codes.iter().enumerate().map(weight).collect()
}

#[test]
fn solving_undoes_a_product_with_the_damped_hessian() {
    for columns in [1, 37, 300, 1100] {
        let inputs = correlated_inputs(columns);
        let rows = normal_matrix(19, columns);
        let mut solved = matmul_transposed(&rows, &hessian(&inputs)).plus(&rows);
        damped_metric(&inputs).solve(&mut solved);
        assert!(solved.values.iter().zip(&rows.values).all(|(a, b)| (a - b).abs() < 1e-4), "{columns}");
    }
}

#[test]
fn feedback_lowers_the_error_of_the_outputs_and_ggml_decodes_what_the_solver_chose() {
    for form in all_forms() {
        // The rows are longer than a panel, and with 576 columns the last group of 128 is short.
        let columns = if form.format.block_weights() == 256 { 768 } else { 576 };
        let inputs = correlated_inputs(columns);
        let weights = normal_matrix(21, columns);
        let output_error = |metric: ErrorMetric| {
            let mut rounded = weights.clone();
            let bytes = quantize(form, &metric, ScaleChoice::Search, &mut rounded).unwrap();
            let read = read_back(form, &bytes, &rounded);
            assert!(read.iter().zip(&rounded.values).all(|(a, b)| (a - b).abs() < 5e-5), "{form:?}");
            let errors = matmul_transposed(&inputs, &rounded.minus(&weights));
            errors.values.iter().map(|error| error * error).sum::<f32>()
        };
        let without_feedback = output_error(ErrorMetric::uniform(columns));
        let with_feedback = output_error(damped_metric(&inputs));
        assert!(
            with_feedback < 0.2 * without_feedback,
            "{form:?}: {with_feedback} against {without_feedback}"
        );
    }
}

#[test]
fn zeros_and_a_singular_hessian_give_finite_weights() {
    for form in all_forms() {
        let mut weights = normal_matrix(3, 512);
        weights.values[100..1024].fill(0.0);
        let constant_inputs = Matrix { values: vec![1.0; 50 * 512], columns: 512 };
        let bytes =
            quantize(form, &damped_metric(&constant_inputs), ScaleChoice::Search, &mut weights).unwrap();
        let read = read_back(form, &bytes, &weights);
        assert!(read.iter().all(|x| x.abs() < 0.2) && read[512..1024] == [0.0; 512], "{form:?}");
    }
}
