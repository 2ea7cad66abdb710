// What the user asked for, grouped by the code that reads it. flags.cpp gives each field its flag, its limits and its
// line of help. An empty optional or string leaves the choice to the command.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "data/chat/labels.h"
#include "kernels/cuda/gpu.h"
#include "model/config/tuning.h"
#include "model/loss.h"
#include "parallel/layout.h"
#include "parallel/optim/lr_schedule.h"

namespace titanite {

enum class Command { train, eval, generate, inspect, prepare, plan, new_model, export_model, check, microbench };

constexpr bool trains(Command command) { return command == Command::train || command == Command::plan; }

constexpr const char* name_of(DType dtype) { return dtype == DType::bf16 ? "bf16" : "fp32"; }  // as --dtype has it

// --- The model: setup/model_source.h

struct TuningSettings {
    std::vector<std::string> freeze;
    std::vector<std::string> lr_scale;  // PART=X
    std::optional<int64_t> lora_rank;
    std::optional<double> lora_alpha;
    std::vector<std::string> lora_targets;
    std::vector<std::string> unfreeze;
    std::string adapter;
    Quantize quantize = Quantize::none;

    bool has_lora() const { return lora_rank || !adapter.empty(); }
};

// How a record becomes tokens and pixels.
struct EncodingSettings {
    std::string chat_format;
    std::string chat_template;
    std::vector<std::string> template_variables;  // KEY=VALUE
    TrainOn train_on = TrainOn::answers;
    std::optional<int64_t> max_tokens;
    std::optional<int64_t> max_pixels;
    std::optional<int64_t> min_pixels;
    std::optional<double> video_fps;
    std::optional<int64_t> video_max_frames;
    std::optional<int64_t> video_max_pixels;
    std::optional<bool> nested_video_markers;
};

// Of a recommender: setup/recommender_setup.h
struct TableSettings {
    std::optional<bool> row_wise;        // Adagrad
    std::vector<std::string> shardings;  // GLOB=SHARDING
};

struct ModelSettings {
    std::string name;  // a folder, a name in the hub's cache, or a preset
    bool from_scratch = false;
    std::optional<DType> dtype;
    bool fp8 = false;
    double moe_balance_loss = 0;
    std::optional<OptimizerKind> optimizer;  // it decides what is kept for each parameter
    TuningSettings tuning;
    EncodingSettings encoding;
    LossSettings loss;
    TableSettings tables;
};

// For `eval --loss dpo`: the model that the run started from. A flag gives the name, and a run's config all of it.
struct ReferenceSettings {
    std::string name;
    std::string adapter;
    bool from_scratch = false;
    std::optional<Quantize> quantize;
};

// --- The data: setup/open_data.h and setup/data_feed.h

struct DataSettings {
    std::vector<std::string> files;
    std::vector<std::string> weights;
    std::vector<std::string> columns;  // KEY=COLUMN
    std::vector<std::string> media_roots;
    std::optional<int64_t> seq_len;
    std::optional<double> eval_split;
    bool skip_bad_samples = false;
};

struct BatchSettings {
    int64_t size = 32;
    std::optional<int64_t> micro_tokens;
    bool no_shuffle = false;
};

// --- Training: setup/training_defaults.h and train/

struct ScheduleSettings {
    std::optional<int64_t> steps;
    std::optional<int64_t> epochs;
    std::optional<double> lr;
    LrShape shape = LrShape::cosine;
    double min_lr = 0;
    std::optional<int64_t> warmup_steps;
    std::optional<int64_t> decay_steps;
};

struct OptimizerSettings {
    double beta1 = 0.9;
    std::optional<double> beta2;
    double adam_eps = 1e-8;
    std::optional<double> muon_momentum;
    std::optional<double> adagrad_eps;
    std::optional<double> weight_decay;
    std::optional<double> grad_clip;
};

struct EvaluationSettings {
    std::vector<std::string> files;
    std::optional<int64_t> every;
};

// The run's folder and its checkpoints. Times are in seconds.
struct RunSettings {
    std::string out;
    std::optional<DType> save_dtype;
    std::optional<int64_t> save_every;
    std::optional<double> save_interval;
    std::optional<int64_t> keep;
    bool resume = false;
    std::optional<double> time_limit;

    bool asks_for_checkpoints() const { return save_every || save_interval > 0 || keep || time_limit || resume; }
};

struct WatchSettings {
    std::string graph;
    std::optional<int64_t> graph_step;
    std::string graph_ranks;
    bool log_collectives = false;
    bool profile = false;
};

// --- Where it runs: setup/machine.h and setup/choose_layout.h

struct MachineSettings {
    std::optional<Backend> device;
    std::optional<int64_t> threads;
    std::optional<double> max_memory;  // GiB, as is the next
    std::optional<double> max_host_memory;
    GpuSettings gpu;
    std::optional<bool> by_nccl;
    double timeout = 1800;  // seconds
    bool no_check = false;
};

struct LayoutSettings {
    int64_t dp = 1;
    std::optional<int64_t> fsdp;
    int64_t cp = 1;
    int64_t tp = 1;
    int64_t pp = 1;
    int64_t ep = 1;
    int64_t vision_tp = 1;
    Schedule pp_schedule = Schedule::one_f_one_b;
    std::optional<int64_t> pp_chunks;
    std::optional<Recompute> recompute;
    Offload offload = Offload::none;
    bool keep_weights = false;
    std::string replicate_below;
    std::vector<std::string> replicate;
    std::vector<std::string> shard;
    std::vector<std::string> place;  // TOWER=RANKS
};

// --- The other commands

struct ClusterSettings {
    std::optional<int64_t> ranks;
    std::optional<int64_t> gpus_per_host;
    std::string gpu;
    std::optional<double> tflops;
    std::optional<double> memory_bandwidth;  // GB/s, as are the next three
    std::optional<double> link_bandwidth;
    std::optional<double> network_bandwidth;
    std::optional<double> host_bandwidth;
    std::optional<double> link_latency;  // microseconds, as is the next
    std::optional<double> network_latency;
};

// A sample to plan for, where there is no data.
struct SampleSettings {
    std::optional<int64_t> images;
    std::string image_size;
    std::optional<int64_t> labels;
};

struct PlanSettings {
    ClusterSettings cluster;
    SampleSettings sample;
    bool search_layouts = false;
    bool every_rank = false;
    double expert_skew = 3;
};

struct GenerateSettings {
    std::optional<std::string> prompt;
    std::vector<std::string> images;
    std::vector<std::string> videos;
    std::optional<std::string> system;
    bool raw = false;
    bool no_think = false;
    int64_t batch_size = 64;
    int64_t max_new_tokens = 256;
    double temperature = 0;
    int64_t top_k = 0;
    double top_p = 1;
};

// For `check` and `microbench`.
struct KernelSettings {
    std::vector<std::string> globs;
    std::optional<DType> dtype;
    std::optional<bool> large_sizes;
    std::string ladder;
    std::string model;
    std::optional<int64_t> tokens;
    bool json = false;
};

struct InspectSettings {
    int64_t show = 3;
    std::optional<bool> color;
};

struct PrepareSettings {
    std::string tokenizer;
    std::string out;
    int64_t shard_tokens = 100'000'000;
};

struct NewSettings {
    std::string preset;
    std::string tokenizer;
    std::string out;
};

struct ExportSettings {
    std::string checkpoint;
    std::string out;
    bool adapter = false;
    std::optional<std::optional<DType>> save_dtype;  // without any, as the run; with an empty one, auto
    std::string model;
};

// Only what puts a whole command together takes all of these.
struct Settings {
    Command command = Command::train;
    ModelSettings model;
    DataSettings data;
    BatchSettings batch;
    ScheduleSettings schedule;
    OptimizerSettings optimizer;
    EvaluationSettings evaluation;
    ReferenceSettings reference;
    RunSettings run;
    WatchSettings watch;
    MachineSettings machine;
    LayoutSettings layout;
    PlanSettings plan;
    GenerateSettings generate;
    KernelSettings kernels;
    InspectSettings inspect;
    PrepareSettings prepare;
    NewSettings new_model;
    ExportSettings export_model;
    int64_t seed = 0;
    bool json = false;

    bool evaluates() const { return data.eval_split || !evaluation.files.empty(); }
};

}  // namespace titanite
