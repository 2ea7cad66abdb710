// What the user asked for. commands/flags/flags.cpp gives each field its flag, its limits and its line of help.
// An empty optional or string leaves the choice to the command.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace titanite {

enum class Command { train, eval, generate, inspect, prepare, plan, new_model, export_model, check, microbench };

struct Options {
    Command command = Command::train;

    // Model and data
    std::string model;
    std::string init = "pretrained";
    std::string tokenizer;
    std::vector<std::string> data;
    std::vector<std::string> data_weights;
    std::vector<std::string> columns;  // KEY=COLUMN
    std::vector<std::string> media_roots;
    std::string chat_format;
    std::string chat_template;
    std::vector<std::string> template_variables;  // KEY=VALUE
    std::string train_on;
    std::optional<int64_t> max_tokens;
    std::optional<int64_t> seq_len;
    std::optional<int64_t> max_pixels;
    std::optional<int64_t> min_pixels;
    std::string bad_samples = "stop";
    std::optional<double> video_fps;
    std::optional<int64_t> video_max_frames;
    std::optional<int64_t> video_max_pixels;
    std::string video_markers;

    // Training
    std::string out;
    int64_t batch_size = 32;
    std::optional<int64_t> steps;
    std::optional<int64_t> epochs;
    std::optional<double> lr;
    std::string lr_schedule = "cosine";
    double min_lr = 0;
    std::optional<int64_t> warmup_steps;
    std::optional<int64_t> decay_steps;
    double beta1 = 0.9;
    std::optional<double> beta2;
    double adam_eps = 1e-8;
    std::optional<double> weight_decay;
    double grad_clip = 1;
    double moe_balance_loss = 0;
    int64_t seed = 0;
    bool no_shuffle = false;
    std::string save_dtype;

    // Checkpoints. Times are in seconds.
    std::optional<int64_t> save_every;
    std::optional<double> save_interval;
    std::optional<int64_t> keep;
    bool resume = false;
    std::optional<double> time_limit;
    double timeout = 1800;
    std::string checkpoint;
    bool adapter = false;

    // Machine
    std::string device = "auto";
    std::string dtype = "auto";
    bool fp8 = false;
    std::optional<int64_t> threads;
    std::optional<int64_t> micro_tokens;

    std::optional<double> max_memory;  // GiB, as is the next
    std::optional<double> max_host_memory;
    std::string offload = "none";
    bool deterministic = false;
    std::string attention = "auto";
    std::string transport = "auto";
    bool no_check = false;

    // Layout
    int64_t dp = 1;
    std::optional<int64_t> fsdp;
    int64_t cp = 1;
    int64_t tp = 1;
    int64_t pp = 1;
    int64_t ep = 1;
    int64_t vision_tp = 1;
    std::string pp_schedule = "1f1b";
    std::optional<int64_t> pp_chunks;
    std::string recompute = "auto";
    std::string fsdp_weights = "regather";
    std::string replicate_below;
    std::vector<std::string> replicate;
    std::vector<std::string> shard;
    std::vector<std::string> place;  // TOWER=RANKS

    // Fine-tuning
    std::vector<std::string> freeze;
    std::vector<std::string> lr_scale;  // PART=X
    std::optional<int64_t> lora_rank;
    std::optional<double> lora_alpha;
    std::vector<std::string> lora_targets;
    std::vector<std::string> unfreeze;
    std::string adapter_folder;
    std::string quantize = "none";
    std::vector<std::string> eval_data;
    std::optional<double> eval_split;
    std::optional<int64_t> eval_every;

    // The step's graph
    std::string graph;
    std::optional<int64_t> graph_step;
    std::string graph_ranks;
    bool log_collectives = false;
    bool profile = false;

    // Planning
    std::optional<int64_t> ranks;
    std::optional<int64_t> gpus_per_host;
    std::string gpu;
    bool search_layouts = false;
    bool every_rank = false;
    std::optional<int64_t> sample_images;
    std::string image_size;
    std::optional<int64_t> sample_labels;
    std::optional<double> tflops;
    std::optional<double> memory_bandwidth;  // GB/s, as are the next three
    std::optional<double> link_bandwidth;
    std::optional<double> network_bandwidth;
    std::optional<double> host_bandwidth;
    std::optional<double> link_latency;  // microseconds, as is the next
    std::optional<double> network_latency;
    double expert_skew = 3;

    // Checking and timing kernels
    std::vector<std::string> kernels;  // globs
    std::string only_dtype;
    std::string sizes = "auto";
    std::string ladder;

    // Inspecting and preparing data
    int64_t show = 3;
    std::string color = "auto";
    int64_t shard_tokens = 100'000'000;

    // Generating
    std::optional<std::string> prompt;
    std::vector<std::string> images;
    std::vector<std::string> videos;
    std::optional<std::string> system;
    bool raw = false;
    bool no_think = false;
    int64_t max_new_tokens = 256;
    double temperature = 0;
    int64_t top_k = 0;
    double top_p = 1;

    bool json = false;

    bool trains() const { return command == Command::train || command == Command::plan; }  // `plan` stands for `train`
    bool evaluates() const { return eval_split || !eval_data.empty(); }
    bool asks_for_checkpoints() const { return save_every || save_interval > 0 || keep || time_limit || resume; }
    bool has_lora() const { return lora_rank || !adapter_folder.empty(); }
    bool from_scratch() const { return init == "scratch"; }
};

}  // namespace titanite
