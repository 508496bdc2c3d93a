//! Experts that stay in main memory. There is no GPU here, so a rank on the CPU stands in for one.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use enginery_runtime::llama::{self, DeviceSplit, Devices, LlamaContext, LlamaModel};
use enginery_runtime::{Backend, BatchEntry, KvCache, Load};

use crate::compile::runtime_logits;
use crate::support::*;
use crate::targets::hollow;

const GIB: u64 = 1 << 30;

#[test]
fn the_plan_keeps_the_fewest_experts_in_main_memory_and_says_so() {
    let home = hollow("Mixtral-8x7B-Instruct-v0.1");
    let spec = |target: &str| home.spec("tiny.yaml", &format!("quantization: q4_0\ntarget: {{{target}}}"));
    let plan = || home.run(&["plan", "jobs", "--json"]).json()["jobs"][0].take();
    spec("device: l4");
    home.run(&["plan", "jobs"]).fails(1, &["`target.host_experts: true`"]);

    spec("device: l4, host_experts: true");
    let fitted = plan();
    // A layer has 8 experts of three matrices, with 4.5 bits a weight.
    let layer_bytes = 8 * 3 * 4096 * 14336 * 9 / 16;
    let layers = fitted["placement"]["host_expert_layers"].as_u64().unwrap();
    let host_bytes = layers * layer_bytes;
    assert_eq!(fitted["host_expert_bytes"], host_bytes);
    assert_eq!(fitted["ranks"][0]["weights_bytes"], fitted["engine_bytes"].as_u64().unwrap() - host_bytes);
    assert!(fitted["ranks"][0]["headroom_bytes"].as_u64().unwrap() < layer_bytes);
    assert!(
        (host_bytes + GIB / 2..host_bytes + 8 * GIB)
            .contains(&fitted["serve_memory_bytes"].as_u64().unwrap())
    );
    let layers_text = format!("in main memory (layers 0 to {})", layers - 1);
    assert_has(home.run(&["plan", "jobs"]).ok(), &[&layers_text, "on the GPU"]);

    spec("device: a100-80gb, host_experts: true");
    assert_eq!(plan()["host_expert_bytes"], Value::Null);
    spec("hardware: cuda, memory: 2GiB, host_experts: true");
    home.run(&["plan", "jobs"]).fails(1, &["`target.memory` is 2"]);
    spec("hardware: cpu, host_experts: true");
    home.run(&["plan", "jobs"]).fails(1, &["`target.host_experts` needs a GPU"]);
    spec("runtime: vllm, host_experts: true");
    home.run(&["plan", "jobs"]).fails(1, &["`target.host_experts` has no effect"]);
    let dense = Home::with(&Tiny::llama(), "target: {device: l4, host_experts: true}");
    dense.run(&["plan", "jobs"]).fails(1, &["a model without experts"]);
}

/// Starts a rank behind a relay that counts the bytes which are sent to it, and returns the relay's port.
fn start_counted_rank(bytes_sent: Arc<AtomicUsize>) -> u16 {
    let rank_port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    thread::spawn(move || llama::serve_rank(rank_port, 1));
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    let relay_port = relay.local_addr().unwrap().port();
    // A rank serves one client at a time.
    thread::spawn(move || {
        for mut client in relay.incoming().flatten() {
            let mut rank = until(|| TcpStream::connect(("127.0.0.1", rank_port)), Result::is_ok).unwrap();
            for stream in [&client, &rank] {
                stream.set_nodelay(true).unwrap();
            }
            let (mut to_client, mut from_rank) = (client.try_clone().unwrap(), rank.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut from_rank, &mut to_client));
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = client.read(&mut buffer) {
                bytes_sent.fetch_add(length, Ordering::SeqCst);
                rank.write_all(&buffer[..length]).unwrap();
            }
            rank.shutdown(Shutdown::Both).unwrap();
        }
    });
    relay_port
}

#[test]
fn a_device_gets_no_experts_of_the_first_layers_and_gives_the_same_logits() {
    let case = Case::new("families/mixtral", "quantization: float32");
    case.home.build().ok();
    let gguf = case.home.path("out/model.gguf");
    let text = &ids(&case.expected["ids"])[..8];
    let expected = runtime_logits(&gguf, text);

    let bytes_sent = |host_layers: usize| {
        let counter = Arc::new(AtomicUsize::new(0));
        let relay_port = start_counted_rank(counter.clone());
        let devices = Devices::ranks(&[relay_port], DeviceSplit::Layers(vec![2])).unwrap();
        let model = LlamaModel::load_on(&devices.with_host_experts(host_layers), &gguf, &[], 1).unwrap();
        let mut context = LlamaContext::new(&model, Load::new(1, 32, KvCache::Float32), 1).unwrap();
        let entries: Vec<BatchEntry> = text
            .iter()
            .zip(0..)
            .map(|(&token, position)| BatchEntry { token, position, slot: 0, wants_logits: true })
            .collect();
        context.decode(&entries).unwrap();
        let logits: Vec<f32> =
            (0..text.len()).flat_map(|index| context.logits(index).unwrap().to_vec()).collect();
        assert!(logits.iter().zip(&expected).all(|(ours, theirs)| (ours - theirs).abs() < 1e-4));
        counter.load(Ordering::SeqCst) as f64
    };
    // A layer has 6 experts of three matrices. The rest of the traffic differs a little too.
    let layer_bytes = f64::from(6 * 3 * 64 * 96 * 4);
    let [whole, one_less] = [0, 1].map(bytes_sent);
    assert!(((whole - one_less) / layer_bytes - 1.0).abs() < 0.1, "{whole} against {one_less}");
}
