//! The commands that compile and launch an export. They come from the same settings as its files, so the two agree.

use std::collections::BTreeMap;
use std::path::Path;

use enginery_compiler::export::{Writer, megatron};
use enginery_model::text::TextProcessor;
use enginery_model::{Description, Files, Result};
use enginery_reference::NumberType;
use enginery_runtime::Generation;
use enginery_spec::Runtime;
use serde_json::{Value, json};

use super::parsers::vllm_parser_flags;
use super::settings::{ExportRecipe, LaunchOptions};
pub use super::shell::quote_command;
use super::shell::{self, ENGINE_FOLDER, command_with_flags, resolve_engine_folder};

/// The file that has the commands in a form for programs.
pub const LAUNCH_FILE: &str = "launch.json";
pub const BUILD_SCRIPT: &str = "build.sh";
pub const LAUNCH_SCRIPT: &str = "launch.sh";
/// The most tokens that one step takes. This is TensorRT-LLM's own default.
pub const STEP_TOKENS: usize = 8192;

/// What a vendor's tool adds to an engine.
pub struct ToolOutput {
    /// The subfolder that the tool writes.
    pub folder: &'static str,
    /// The files that must then be in it.
    pub required_files: Vec<String>,
}

impl ExportRecipe {
    /// Returns `None` for a runtime that needs no tool.
    pub fn tool_output(&self) -> Option<ToolOutput> {
        if let Writer::TensorRt { .. } = self.artifact.writer {
            let ranks = 0..self.launch.split.world_size();
            let mut required_files: Vec<_> = ranks.map(|rank| format!("rank{rank}.engine")).collect();
            required_files.push("config.json".into());
            return Some(ToolOutput { folder: "engine", required_files });
        }
        if self.runtime == Runtime::OptimumNeuron {
            let required_files = vec!["model.pt".into(), "neuron_config.json".into()];
            return Some(ToolOutput { folder: "neuron", required_files });
        }
        None
    }

    fn tool_output_path(&self) -> Option<String> {
        Some(format!("{ENGINE_FOLDER}/{}", self.tool_output()?.folder))
    }

    /// Returns the variables that the commands need.
    pub fn environment(&self) -> BTreeMap<String, String> {
        let mut environment = BTreeMap::new();
        let layers_per_stage = &self.launch.split.layers_per_stage;
        if self.runtime == Runtime::Vllm && layers_per_stage.len() > 1 {
            let counts: Vec<_> = layers_per_stage.iter().map(usize::to_string).collect();
            environment.insert("VLLM_PP_LAYER_PARTITION".into(), counts.join(","));
        }
        if self.runtime == Runtime::Mindspeed {
            environment.insert("CUDA_DEVICE_MAX_CONNECTIONS".into(), "1".into());
        }
        environment
    }

    /// Returns the command that runs the vendor's compiler on the engine in `folder`, if the runtime has one.
    pub fn build_command_in(&self, folder: &Path) -> Option<Vec<String>> {
        Some(resolve_engine_folder(self.build_command()?, folder))
    }

    /// Returns the command that serves the engine in `folder`. The runtime must have a server. The call blocks.
    pub fn server_command_in(&self, folder: &Path) -> Result<Vec<String>> {
        let text = TextProcessor::load(&Files::in_folder(folder)?, None)?;
        Ok(resolve_engine_folder(self.server_command(&text), folder))
    }

    /// Returns the names and contents of the files that hold the commands: scripts for people, and JSON for programs.
    pub fn command_files(&self, model: &Description, text: &TextProcessor) -> Vec<(&'static str, String)> {
        let environment = self.environment();
        let build = self.build_command();
        let launch = if self.runtime == Runtime::Mindspeed {
            self.mindspeed_inference_command(model, text)
        } else {
            self.server_command(text)
        };

        let mut files = Vec::new();
        if let Some(build) = &build {
            files.push((BUILD_SCRIPT, shell::script(build, &environment)));
        }
        files.push((LAUNCH_SCRIPT, shell::script(&launch, &environment)));
        let commands =
            json!({ "runtime": self.runtime, "env": environment, "build": build, "launch": launch });
        files.push((LAUNCH_FILE, format!("{commands:#}\n")));
        files
    }

    fn build_command(&self) -> Option<Vec<String>> {
        let output = self.tool_output_path()?;
        if self.runtime == Runtime::OptimumNeuron {
            Some(self.neuron_build_command(output))
        } else {
            Some(self.tensorrt_build_command(output))
        }
    }

    fn server_command(&self, text: &TextProcessor) -> Vec<String> {
        match self.runtime {
            Runtime::TensorrtLlm => self.tensorrt_server_command(),
            Runtime::OptimumNeuron => self.neuron_server_command(),
            _ => [self.vllm_server_command(), vllm_parser_flags(text)].concat(),
        }
    }

    fn neuron_build_command(&self, output: String) -> Vec<String> {
        let LaunchOptions { split, batch_size, sequence_length, family, .. } = &self.launch;
        let flags = json!({
            "model": ENGINE_FOLDER,
            "task": "text-generation",
            "instance_type": family,
            "batch_size": batch_size,
            "sequence_length": sequence_length,
            "tensor_parallel_size": split.tensor,
        });
        // The module is run directly, since `optimum-cli export` would pass these words through a shell.
        let mut words = command_with_flags(&["python3", "-m", "optimum.exporters.neuron"], flags);
        words.push(output);
        words
    }

    fn neuron_server_command(&self) -> Vec<String> {
        let flags = json!({
            "model": self.tool_output_path(),
            "tensor_parallel_size": self.launch.split.tensor,
            "batch_size": self.launch.batch_size,
            "sequence_length": self.launch.sequence_length,
        });
        command_with_flags(&["optimum-cli", "neuron", "serve"], flags)
    }

    /// By default a prompt may fill the sequence but for one generated token.
    fn max_input_length(&self) -> usize {
        self.launch.options.max_input_length.unwrap_or(self.launch.sequence_length - 1)
    }

    fn tensorrt_build_command(&self, output: String) -> Vec<String> {
        let LaunchOptions { batch_size, sequence_length, options, .. } = &self.launch;
        let switch = |is_on| if is_on { "enable" } else { "disable" };
        let is_fp8 = self.artifact.scheme.weights.is_some_and(|weights| weights.numbers == NumberType::Fp8);
        let gemm_plugin = if is_fp8 { None } else { Some("auto") };
        let flags = json!({
            "checkpoint_dir": ENGINE_FOLDER,
            "output_dir": output,
            "max_batch_size": batch_size,
            "max_input_len": self.max_input_length(),
            "max_seq_len": sequence_length,
            "max_num_tokens": self.max_input_length().max(STEP_TOKENS),
            "max_beam_width": options.max_beams.unwrap_or(1),
            "gemm_plugin": gemm_plugin,
            "use_fused_mlp": switch(options.fused_mlp.unwrap_or(true)),
            "max_prompt_embedding_table_size": options.prompt_table_size,
            "streamingllm": options.streaming.map(switch),
            "workers": options.workers,
        });
        command_with_flags(&["trtllm-build"], flags)
    }

    fn tensorrt_server_command(&self) -> Vec<String> {
        let LaunchOptions { split, batch_size, sequence_length, options, .. } = &self.launch;
        let compiled = self.tool_output_path();
        let backend = if compiled.is_some() { "tensorrt" } else { "pytorch" };
        let expert_ranks = if split.expert > 1 { Some(split.expert) } else { None };
        let flags = json!({
            "backend": backend,
            "tokenizer": ENGINE_FOLDER,
            "tp_size": split.tensor,
            "pp_size": split.pipeline,
            "ep_size": expert_ranks,
            "max_batch_size": batch_size,
            "max_seq_len": sequence_length,
            "max_num_tokens": self.max_input_length().max(STEP_TOKENS),
            "max_beam_width": options.max_beams,
        });
        command_with_flags(&["trtllm-serve", compiled.as_deref().unwrap_or(ENGINE_FOLDER)], flags)
    }

    fn vllm_server_command(&self) -> Vec<String> {
        let LaunchOptions { split, batch_size, sequence_length, defaults, .. } = &self.launch;
        let mut flags = json!({
            "tensor-parallel-size": split.tensor,
            "pipeline-parallel-size": split.pipeline,
            "enable-expert-parallel": split.expert > 1,
            "dtype": self.artifact.scheme.dtype,
            "kv-cache-dtype": self.artifact.scheme.kv_cache,
            "max-num-seqs": batch_size,
            "max-model-len": sequence_length,
        });
        if *defaults != Generation::default() {
            flags["override-generation-config"] = self.generation_defaults().to_string().into();
        }
        command_with_flags(&["vllm", "serve", ENGINE_FOLDER], flags)
    }

    /// MindSpeed has no server, so its launch command runs the inference script.
    fn mindspeed_inference_command(&self, model: &Description, text: &TextProcessor) -> Vec<String> {
        let launch = &self.launch;
        let end_tokens = self.extra_end_tokens(text);
        let end_tokens = if end_tokens.is_empty() { None } else { Some(end_tokens) };
        let run_flags = json!({
            "load": ENGINE_FOLDER,
            "tokenizer-type": "PretrainedFromHF",
            "tokenizer-name-or-path": ENGINE_FOLDER,
            "seq-length": launch.sequence_length,
            "micro-batch-size": launch.batch_size,
            "no-load-optim": true,
            "no-load-rng": true,
            "exit-on-missing-checkpoint": true,
            "attention-dropout": 0,
            "hidden-dropout": 0,
            "attention-softmax-in-fp32": true,
            "no-masked-softmax-fusion": true,
            "no-gradient-accumulation-fusion": true,
            "use-kv-cache": launch.use_cache,
            "use-flash-attn": launch.flash_attention,
            "task": launch.options.task.map_or(json!("greedy"), |task| json!(task)),
            "add-eos-token": end_tokens,
        });

        let mut flags = megatron::arguments(&self.artifact, model);
        if let Value::Object(run_flags) = run_flags {
            flags.extend(run_flags);
        }
        if let Value::Object(defaults) = self.generation_defaults() {
            for (key, value) in defaults {
                // The stop tokens are among the end tokens above.
                if key != "stop_token_ids" {
                    flags.insert(key.replace('_', "-"), value);
                }
            }
        }
        let processes = launch.split.world_size().to_string();
        command_with_flags(&["torchrun", "--nproc_per_node", &processes, "inference.py"], flags.into())
    }

    /// Spells the tokens that end a reply, but for the tokenizer's `eos_token`, at which MindSpeed stops anyway.
    fn extra_end_tokens(&self, text: &TextProcessor) -> Vec<String> {
        let eos_id = text.tokenizer.named_id("eos_token");
        let model_ids = text.ends.tokens_to_store();
        let spec_ids = self.launch.defaults.stop_token_ids.iter().flatten();
        let ids = model_ids.iter().chain(spec_ids).filter(|id| Some(**id) != eos_id);
        ids.filter_map(|id| Some(text.tokenizer.piece(*id)?.spelling.clone())).collect()
    }

    /// Returns the spec's `serve.defaults` as JSON. It goes by way of text, which keeps 0.7 from becoming 0.699999988.
    fn generation_defaults(&self) -> Value {
        serde_json::to_string(&self.launch.defaults).and_then(|text| text.parse()).unwrap_or_default()
    }
}
