//! The commands that compile and launch an export. They come from the same settings as its files, so the two agree.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_compiler::export::{Writer, megatron};
use enginery_model::Description;
use enginery_model::text::Text;
use enginery_reference::Numbers;
use enginery_spec::Runtime;
use serde_json::{Map, Value, json};

use super::{Export, LaunchOptions};

pub const LAUNCH: &str = "launch.json";
pub const BUILD_SCRIPT: &str = "build.sh";
pub const LAUNCH_SCRIPT: &str = "launch.sh";
/// At the start of a word, it stands for the engine's folder.
const HERE: &str = "{engine}";
/// The most tokens of one step: TensorRT-LLM's own default.
pub const STEP_TOKENS: usize = 8192;

/// `true` is a flag without a value, and `false` and null are none.
fn words(start: &[&str], flags: Value) -> Vec<String> {
    let word = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let flags =
        flags.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null() && **value != false);
    let flags = flags.flat_map(|(flag, value)| {
        let values = match value {
            Value::Bool(_) => Vec::new(),
            Value::Array(all) => all.iter().map(word).collect(),
            one => vec![word(one)],
        };
        [format!("--{flag}")].into_iter().chain(values)
    });
    start.iter().map(|word| word.to_string()).chain(flags).collect()
}

fn within(folder: &Path, words: Vec<String>) -> Vec<String> {
    let placed = |word: String| {
        word.strip_prefix(HERE).map_or(word.clone(), |rest| format!("{}{rest}", folder.display()))
    };
    words.into_iter().map(placed).collect()
}

fn quoted(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./,=:".contains(c));
    match word.strip_prefix(HERE) {
        Some("") => "\"$engine\"".into(),
        Some(rest) => format!("\"$engine\"{}", quoted(rest)),
        None if is_plain => word.into(),
        None => format!("'{}'", word.replace('\'', r"'\''")),
    }
}

/// As a shell would take it.
pub fn line(words: &[String]) -> String {
    words.iter().map(|word| quoted(word)).collect::<Vec<_>>().join(" ")
}

impl Export {
    /// The folder within the engine's that its tool writes, and the files that must then be there.
    pub fn output(&self) -> Option<(&'static str, Vec<String>)> {
        let ranks = (0..self.launch.split.world()).map(|rank| format!("rank{rank}.engine"));
        match (self.runtime, self.artifact.writer) {
            (_, Writer::TensorRt { .. }) => Some(("engine", ranks.chain(["config.json".into()]).collect())),
            (Runtime::OptimumNeuron, _) => {
                Some(("neuron", vec!["model.pt".into(), "neuron_config.json".into()]))
            }
            _ => None,
        }
    }

    pub fn environment(&self) -> BTreeMap<String, String> {
        let stages: Vec<_> = self.launch.split.layers_per_stage.iter().map(usize::to_string).collect();
        let variable = match self.runtime {
            Runtime::Vllm if stages.len() > 1 => Some(("VLLM_PP_LAYER_PARTITION", stages.join(","))),
            Runtime::Mindspeed => Some(("CUDA_DEVICE_MAX_CONNECTIONS", "1".into())),
            _ => None,
        };
        variable.map(|(name, value)| (name.into(), value)).into_iter().collect()
    }

    pub fn build_in(&self, folder: &Path) -> Option<Vec<String>> {
        self.build().map(|words| within(folder, words))
    }

    /// For a runtime with a server.
    pub fn launch_in(&self, folder: &Path) -> Vec<String> {
        within(folder, self.server())
    }

    fn build(&self) -> Option<Vec<String>> {
        let LaunchOptions { split, batch_size, sequence_length, options, family, .. } = &self.launch;
        let output = format!("{HERE}/{}", self.output()?.0);
        if self.runtime == Runtime::OptimumNeuron {
            // `optimum-cli export` would pass these words through a shell.
            let flags = json!({
                "model": HERE, "task": "text-generation", "instance_type": family, "batch_size": batch_size,
                "sequence_length": sequence_length, "tensor_parallel_size": split.tensor,
            });
            return Some(
                [words(&["python3", "-m", "optimum.exporters.neuron"], flags), vec![output]].concat(),
            );
        }
        let (input, switch) =
            (
                options.max_input_length.unwrap_or(sequence_length - 1),
                |on| if on { "enable" } else { "disable" },
            );
        let is_fp8 = self.artifact.scheme.weights.is_some_and(|plain| plain.numbers == Numbers::Fp8);
        let flags = json!({
            "checkpoint_dir": HERE, "output_dir": output, "max_batch_size": batch_size, "max_input_len": input,
            "max_seq_len": sequence_length, "max_num_tokens": input.max(STEP_TOKENS),
            "max_beam_width": options.max_beams.unwrap_or(1), "gemm_plugin": (!is_fp8).then_some("auto"),
            "use_fused_mlp": switch(options.fused_mlp.unwrap_or(true)),
            "max_prompt_embedding_table_size": options.prompt_table_size, "streamingllm": options.streaming.map(switch),
            "workers": options.workers,
        });
        Some(words(&["trtllm-build"], flags))
    }

    fn server(&self) -> Vec<String> {
        let LaunchOptions { split, batch_size, sequence_length, options, defaults, .. } = &self.launch;
        let (scheme, output) =
            (self.artifact.scheme, self.output().map(|(name, _)| format!("{HERE}/{name}")));
        match self.runtime {
            Runtime::TensorrtLlm => {
                let flags = json!({
                    "backend": if output.is_some() { "tensorrt" } else { "pytorch" }, "tokenizer": HERE,
                    "tp_size": split.tensor, "pp_size": split.pipeline, "ep_size": (split.expert > 1).then_some(split.expert),
                    "max_batch_size": batch_size, "max_seq_len": sequence_length,
                    "max_num_tokens": options.max_input_length.unwrap_or(sequence_length - 1).max(STEP_TOKENS),
                    "max_beam_width": options.max_beams,
                });
                words(&["trtllm-serve", output.as_deref().unwrap_or(HERE)], flags)
            }
            Runtime::OptimumNeuron => {
                let flags = json!({
                    "model": output, "tensor_parallel_size": split.tensor, "batch_size": batch_size, "sequence_length": sequence_length,
                });
                words(&["optimum-cli", "neuron", "serve"], flags)
            }
            _ => {
                let flags = json!({
                    "tensor-parallel-size": split.tensor, "pipeline-parallel-size": split.pipeline,
                    "enable-expert-parallel": split.expert > 1, "dtype": scheme.dtype, "kv-cache-dtype": scheme.kv_cache,
                    "max-num-seqs": batch_size, "max-model-len": sequence_length,
                    "override-generation-config": (*defaults != Default::default()).then(|| self.defaults().to_string()),
                });
                words(&["vllm", "serve", HERE], flags)
            }
        }
    }

    /// By way of text, which keeps 0.7 from becoming 0.699999988.
    fn defaults(&self) -> Value {
        serde_json::to_string(&self.launch.defaults).and_then(|text| text.parse()).unwrap_or_default()
    }

    fn inference(&self, model: &Description, text: &Text) -> Vec<String> {
        let (launch, ends) = (&self.launch, self.launch.defaults.stop_token_ids.iter().flatten());
        let own = text.tokenizer.named_id("eos_token");
        let stored = text.ends.stored();
        let ends = stored.iter().chain(ends).filter(|id| Some(**id) != own);
        let ends: Vec<_> = ends.filter_map(|id| Some(&text.tokenizer.piece(*id)?.spelling)).collect();
        let mut flags = megatron::arguments(&self.artifact, model);
        let more = json!({
            "load": HERE, "tokenizer-type": "PretrainedFromHF", "tokenizer-name-or-path": HERE,
            "seq-length": launch.sequence_length, "micro-batch-size": launch.batch_size,
            "no-load-optim": true, "no-load-rng": true, "exit-on-missing-checkpoint": true,
            "attention-dropout": 0, "hidden-dropout": 0, "attention-softmax-in-fp32": true,
            "no-masked-softmax-fusion": true, "no-gradient-accumulation-fusion": true,
            "use-kv-cache": launch.use_cache, "use-flash-attn": launch.flash_attention,
            "task": launch.options.task.map_or(json!("greedy"), |task| json!(task)),
            "add-eos-token": (!ends.is_empty()).then_some(ends),
        });
        let all = |value: Value| value.as_object().cloned().unwrap_or_else(Map::new);
        let defaults = all(self.defaults()).into_iter().filter(|(key, _)| key != "stop_token_ids");
        flags
            .extend(all(more).into_iter().chain(defaults.map(|(key, value)| (key.replace('_', "-"), value))));
        words(
            &["torchrun", "--nproc_per_node", &launch.split.world().to_string(), "inference.py"],
            flags.into(),
        )
    }

    /// The commands as a file for programs, and as scripts that take further arguments.
    pub fn scripts(&self, model: &Description, text: &Text) -> Vec<(&'static str, String)> {
        let launch =
            if self.runtime == Runtime::Mindspeed { self.inference(model, text) } else { self.server() };
        let (env, build) = (self.environment(), self.build());
        let script = |words: &[String]| {
            let variables: String =
                env.iter().map(|(name, value)| format!("export {name}={}\n", quoted(value))).collect();
            let words = words.iter().map(|word| {
                format!("{}{}", if word.starts_with("--") { " \\\n    " } else { " " }, quoted(word))
            });
            format!(
                "#!/bin/sh\nengine=$(CDPATH= cd -- \"$(dirname -- \"$0\")\" && pwd)\n{variables}exec{} \"$@\"\n",
                words.collect::<String>()
            )
        };
        let all = json!({ "runtime": self.runtime, "env": env, "build": build, "launch": launch });
        let scripts =
            build.iter().map(|words| (BUILD_SCRIPT, script(words))).chain([(LAUNCH_SCRIPT, script(&launch))]);
        scripts.chain([(LAUNCH, format!("{all:#}\n"))]).collect()
    }
}
