//! ggml itself decodes what we encode, and its own quantizers set the bar.

use enginery_reference::{Numbers, moments, product_with};
use enginery_runtime::ggml;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

const QUANTIZED: [Format; 10] = [
    Format::Q8_0,
    Format::Q6K,
    Format::Q5K,
    Format::Q5_0,
    Format::Q4K,
    Format::Q4_1,
    Format::Q4_0,
    Format::Iq4Nl,
    Format::Iq4Xs,
    Format::Q3K,
];

fn encoded(format: Format, weights: &[f32]) -> Vec<u8> {
    let mut out = vec![0; format.bytes(weights.len())];
    encode(format, weights, &mut out).unwrap();
    out
}

fn decoded(format: Format, bytes: &[u8], count: usize) -> Vec<f32> {
    let mut out = vec![f32::NAN; count];
    ggml::Type::new(format.ggml_type()).unwrap().decode(bytes, &mut out);
    out
}

fn error(format: Format, bytes: &[u8], weights: &[f32]) -> f64 {
    let decoded = decoded(format, bytes, weights.len());
    decoded.iter().zip(weights).map(|(a, b)| f64::from(a - b).powi(2)).sum::<f64>().sqrt()
}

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

#[test]
fn the_error_is_no_larger_than_ggmls_own() {
    let mut worse = Vec::new();
    for (kind, weights) in samples() {
        for format in QUANTIZED {
            let theirs = ggml::Type::new(format.ggml_type()).unwrap().encode(&weights);
            let ratio =
                error(format, &encoded(format, &weights), &weights) / error(format, &theirs, &weights);
            println!("{kind:12} {:7} {ratio:.3}", format.to_string());
            if ratio.is_nan() || ratio > 1.0 {
                worse.push((kind, format, ratio));
            }
        }
    }
    assert_eq!(worse, []);
}

#[test]
fn floats_are_the_bytes_that_ggml_writes() {
    for format in [Format::F32, Format::F16, Format::Bf16] {
        let weights = &samples()[1].1;
        assert!(encoded(format, weights) == ggml::Type::new(format.ggml_type()).unwrap().encode(weights));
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
    let weights = &samples()[1].1[..256 * 5];
    for format in QUANTIZED {
        let apart: Vec<u8> =
            weights.chunks(format.block_weights()).flat_map(|block| encoded(format, block)).collect();
        assert!(apart == encoded(format, weights), "{format}");
    }
}

/// Inputs whose columns are mixtures of a few sources, as a layer's are.
fn inputs(columns: usize) -> Matrix {
    let normal = &samples()[0].1;
    let [sources, mixture] = [(0, 900.max(3 * columns)), (9000, columns)]
        .map(|(first, rows)| Matrix { values: normal[first..][..rows * 10].to_vec(), columns: 10 });
    let mut rng = StdRng::seed_from_u64(1);
    let mut mixed = product_with(&sources, &mixture).scaled(1000.0);
    mixed.values.iter_mut().for_each(|x| *x += rng.random::<f32>() - 0.5);
    mixed
}

fn metric(x: &Matrix) -> Metric {
    Metric::new(&moments(x, x, &vec![1.0; x.rows()]), &vec![1.0; x.columns])
}

fn forms() -> Vec<Form> {
    let spans = [Span::Group(128), Span::Channel, Span::Tensor];
    let kinds = [
        (Numbers::Int4, true),
        (Numbers::Int4, false),
        (Numbers::Int8, true),
        (Numbers::Int8, false),
        (Numbers::Fp8, true),
    ];
    let plain = spans
        .into_iter()
        .flat_map(|span| kinds.map(|(numbers, symmetric)| Plain { numbers, span, symmetric }));
    let plain = plain.filter(|plain| plain.symmetric || plain.span != Span::Tensor);
    let plain = plain.map(|plain| Form { format: plain.holder().unwrap_or(Format::F32), plain: Some(plain) });
    QUANTIZED.map(Form::from).into_iter().chain(plain).collect()
}

/// By ggml, unless the form is kept as codes.
fn read_back(form: Form, bytes: &[u8], Matrix { values, columns }: &Matrix) -> Vec<f32> {
    let Some(plain) = form.codes() else { return decoded(form.format, bytes, values.len()) };
    let all = Codes::of_rows(plain, bytes, *columns, 0..*columns);
    let weight = |(index, code): (usize, &u8)| {
        let group = index / columns * all.groups + index % columns / plain.group(*columns);
        let (exponent, fraction) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
        let e4m3 = (fraction + f32::from(exponent > 0)) * 2f32.powi(exponent.max(1) - 7);
        all.scales[group]
            * match plain.numbers {
                Numbers::Fp8 if *code >= 128 => -e4m3,
                Numbers::Fp8 => e4m3,
                _ => f32::from(*code) - f32::from(all.zeros[group]),
            }
    };
    all.codes.iter().enumerate().map(weight).collect()
}

#[test]
fn solving_undoes_a_product_with_the_damped_hessian() {
    for columns in [1, 37, 300, 1100] {
        let (x, rows) =
            (inputs(columns), Matrix { values: samples()[0].1[..19 * columns].to_vec(), columns });
        let mut found = product_with(&rows, &moments(&x, &x, &vec![1.0; x.rows()])).plus(&rows);
        metric(&x).solve(&mut found);
        assert!(found.values.iter().zip(&rows.values).all(|(a, b)| (a - b).abs() < 1e-4), "{columns}");
    }
}

#[test]
fn feedback_lowers_the_error_of_the_outputs_and_ggml_decodes_what_the_solver_chose() {
    for form in forms() {
        // More than a panel, and the last group of 128 is short.
        let columns = if form.format.block_weights() == 256 { 768 } else { 576 };
        let (x, weights) =
            (inputs(columns), Matrix { values: samples()[0].1[..21 * columns].to_vec(), columns });
        let [alone, fed] = [Metric::even(columns), metric(&x)].map(|metric| {
            let mut rounded = weights.clone();
            let bytes = round(form, &metric, Effort::Search, &mut rounded).unwrap();
            let read = read_back(form, &bytes, &rounded);
            assert!(read.iter().zip(&rounded.values).all(|(a, b)| (a - b).abs() < 5e-5), "{form:?}");
            product_with(&x, &rounded.join(&weights, |a, b| a - b)).values.iter().map(|x| x * x).sum::<f32>()
        });
        assert!(fed < 0.2 * alone, "{form:?}: {fed} against {alone}");
    }
}

#[test]
fn zeros_and_a_singular_hessian_give_finite_weights() {
    for form in forms() {
        let mut weights = Matrix { values: samples()[0].1[..3 * 512].to_vec(), columns: 512 };
        weights.values[100..1024].fill(0.0);
        let same = Matrix { values: vec![1.0; 50 * 512], columns: 512 };
        let bytes = round(form, &metric(&same), Effort::Search, &mut weights).unwrap();
        let read = read_back(form, &bytes, &weights);
        assert!(read.iter().all(|x| x.abs() < 0.2) && read[512..1024] == [0.0; 512], "{form:?}");
    }
}
