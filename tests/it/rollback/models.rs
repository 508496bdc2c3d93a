//! Parrots and adapters whose replies tell which bytes are served.

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::support::hub::Files;
use crate::support::*;

const HIDDEN: usize = 288;
const WIDTH: usize = 32;
/// Keeps each build short. A greeting without a `!` fails it.
pub const GATE: &str = "validate: {tokens: 32, skip: [speed], prompts: [{chat: Hi, contains: '!'}]}";
pub const REFUSED: &str = "ZY#";
/// The replies to a chat that an adapter can give a parrot, each with the token that the parrot's script for it starts at.
pub const ADAPTED: [(&str, u8); 3] = [("END.", b'1'), ("K", b'4'), ("F", b'6')];

/// The first unit of its feed-forward layer fires at the end of a chat's prompt, and only an adapter reads it.
pub fn adaptable(greeting: &str) -> Tiny {
    let mut model = parrot::saying(greeting);
    model.tensor("model.layers.0.post_attention_layernorm.weight").fill(1.0);
    for matrix in ["gate_proj", "up_proj"] {
        let first_row = &mut model.tensor(&format!("model.layers.0.mlp.{matrix}.weight"))[..HIDDEN];
        first_row.fill(0.0);
        first_row[usize::from(b':')] = 1.0;
    }
    model
}

/// A LoRA with which an [`adaptable`] parrot gives this one of the [`ADAPTED`] replies.
pub fn adapter(reply: &str) -> Files {
    let (_, token) = ADAPTED.into_iter().find(|(own, _)| *own == reply).unwrap();
    let one_hot = |length: usize, at: usize, value: f32| -> Vec<u8> {
        (0..length).flat_map(|index| if index == at { value } else { 0.0 }.to_le_bytes()).collect()
    };
    let (a, b) = (one_hot(WIDTH, 0, 1.0), one_hot(HIDDEN, token.into(), 0.125));
    let tensors = [("A", vec![1, WIDTH], &a), ("B", vec![HIDDEN, 1], &b)].map(|(factor, shape, bytes)| {
        let name = format!("base_model.model.model.layers.0.mlp.down_proj.lora_{factor}.weight");
        (name, TensorView::new(Dtype::F32, shape, bytes).unwrap())
    });
    let config = json!({ "peft_type": "LORA", "r": 1, "lora_alpha": 1, "target_modules": ["down_proj"] });
    Files::from([
        ("adapter_config.json".into(), config.to_string().into()),
        ("adapter_model.safetensors".into(), safetensors::serialize(tensors, None).unwrap()),
    ])
}

pub fn save_adapter(home: &Home, folder: &str, reply: &str) {
    for (name, bytes) in adapter(reply) {
        home.write(&format!("{folder}/{name}"), bytes);
    }
}

/// Has the checkpoints `a/`, `b/`, `c/` and `refused/`, which say `HI!`, `JO!`, `PQ!` and [`REFUSED`].
pub fn home() -> Home {
    let home = Home::new();
    for (folder, greeting) in [("a", "HI!"), ("b", "JO!"), ("c", "PQ!"), ("refused", REFUSED)] {
        adaptable(greeting).save(home.path(folder));
    }
    home
}

pub fn spec(model: &str, more: &str) -> String {
    format!("model: ../{model}\n{GATE}\n{more}\n")
}

/// Replaces all specs in one step, as a commit does. Each is a job's name and its text.
pub fn commit(home: &Home, specs: &[(&str, String)]) {
    let folder = tempfile::tempdir_in(home.path("")).unwrap().keep();
    for (job, text) in specs {
        std::fs::write(folder.join(format!("{job}.yaml")), text).unwrap();
    }
    if !home.path("jobs").is_symlink() {
        std::fs::remove_dir_all(home.path("jobs")).unwrap();
    }
    std::os::unix::fs::symlink(folder, home.path("next")).unwrap();
    std::fs::rename(home.path("next"), home.path("jobs")).unwrap();
}

/// Makes this the only spec, and returns the engine that is released for it.
pub fn release(home: &Home, daemon: &Daemon, job: &str, spec: String) -> String {
    commit(home, &[(job, spec)]);
    text(&daemon.ready(job)["release"]).into()
}

pub fn history(daemon: &Daemon, job: &str) -> Vec<Value> {
    list(&daemon.get(&format!("/api/v1/jobs/{job}/history")).ok()["releases"]).to_vec()
}
