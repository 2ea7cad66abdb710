#include "commands/flags/flags.h"

#include <fmt/format.h>

#include <algorithm>

#include "data/chat/chat_format.h"
#include "model/config/presets.h"
#include "parallel/trace/hardware.h"

namespace titanite {

std::vector<Flag> flags_of(Settings& s) {
    using enum Command;
    using enum OnResume;
    std::vector<Flag> table;
    const auto add = [&](const std::string& group, const std::vector<Command>& commands,
                         const std::vector<Flag>& flags) {
        for (Flag flag : flags) {
            flag.group = group;
            flag.commands = commands;
            const bool has_own = std::any_of(table.begin(), table.end(), [&](const Flag& other) {
                return other.name == flag.name && other.belongs_to(plan);
            });
            if (flag.belongs_to(train) && !has_own) flag.commands.push_back(plan);  // it takes all of train's
            table.push_back(std::move(flag));
        }
    };
    const Flag::Range positive{1, 1e9};
    const Flag::Range degree{1, 1e6};
    const Flag::Range count{0, 1e9};
    const Flag::Range beta{0, 0.99999999};
    const std::string presets = fmt::format("Presets: {}", fmt::join(preset_names(), ", "));
    const auto dtype_or_auto = [](std::optional<DType>& field) {
        return one_of(field, {{"auto", {}}, {"fp32", DType::fp32}, {"bf16", DType::bf16}});
    };
    const Choice device = one_of(s.machine.device, {{"auto", {}}, {"cpu", Backend::cpu}, {"cuda", Backend::cuda}});
    const Choice bad_samples = one_of(s.data.skip_bad_samples, {{"stop", false}, {"skip", true}});

    std::vector<std::string> gpus;
    for (const GpuModel& gpu : gpu_models) gpus.emplace_back(gpu.name);
    const Flag::Range figure{1e-6, 1e9};

    // clang-format off
    add("Model", {plan}, {
        {"model", &s.model.name, "DIR", "A folder, a name in the local hub cache, or a preset. " + presets},
    });
    add("The machine to plan for", {plan}, {
        {"ranks", &s.plan.cluster.ranks, "N", "Default: as many as the layout's flags need", {1, most_planned_ranks}},
        {"gpus-per-host", &s.plan.cluster.gpus_per_host, "N", "Ranks on a host. Default: 8; for a CPU, all", degree},
        {"gpu", one_of_names(s.plan.cluster.gpu, gpus), "", "Default: h100"},
        {"device", device, "", "cpu plans for hosts like this one, and the others for --gpu"},
        {"tflops", &s.plan.cluster.tflops, "X", "A rank's peak TFLOP/s in --dtype, instead of the GPU's", figure},
        {"memory-bandwidth", &s.plan.cluster.memory_bandwidth, "GB/S", "Likewise", figure},
        {"link-bandwidth", &s.plan.cluster.link_bandwidth, "GB/S", "A rank's, in each direction, within its host", figure},
        {"network-bandwidth", &s.plan.cluster.network_bandwidth, "GB/S", "A rank's, in each direction, between hosts", figure},
        {"host-bandwidth", &s.plan.cluster.host_bandwidth, "GB/S", "PCIe's, in each direction, for --offload", figure},
        {"link-latency", &s.plan.cluster.link_latency, "MICROSECONDS", "Of one hop within a host", count},
        {"network-latency", &s.plan.cluster.network_latency, "MICROSECONDS", "Of one hop between hosts", count},
    });
    add("A sample, where there is no --data", {plan}, {
        {"seq-len", &s.data.seq_len, "N", "Its tokens, those of images included. Default: 2048. With --data, as in train", {2, 1e7}},
        {"images", &s.plan.sample.images, "N", "Default: none, or 1 with --image-size", {0, 1e4}},
        {"image-size", &s.plan.sample.image_size, "WxH", "In pixels, before resizing. Default: 512x512"},
        {"labels", &s.plan.sample.labels, "N", "Its supervised tokens. Default: all the text", positive},
    });
    add("Planning", {plan}, {
        {"auto", &s.plan.search_layouts, "", "Print the fastest layouts that fit. Layout flags that are given stay"},
        {"expert-skew", &s.plan.expert_skew, "X", "For skewed routing: what the busiest rank gets, over an even share", {1, 1e4}},
        {"every-rank", &s.plan.every_rank, "", "Run every rank, even where that is slow"},
        {"json", &s.json, "", "Print JSON"},
    });
    add("Model", {train, eval, generate, inspect}, {
        {"model", &s.model.name, "DIR", "A Hugging Face folder, or the name of a model in the local hub cache"},
        {"init", one_of(s.model.from_scratch, {{"pretrained", false}, {"scratch", true}}),
            "", "scratch: random weights, ignoring any in the folder", {}, must_match},
    });
    add("Model", {train, eval, generate}, {
        {"adapter", &s.model.tuning.adapter, "DIR", "Start from this LoRA adapter, in PEFT's format"},
        {"quantize", one_of(s.model.tuning.quantize, {{"none", Quantize::none}, {"nf4", Quantize::nf4}}),
            "", "Keep the frozen matrices of the decoder's layers in 4 bits, as QLoRA does", {}, must_match},
    });
    add("Model", {new_model}, {
        {"model", &s.new_model.preset, "PRESET", presets},
        {"tokenizer", &s.new_model.tokenizer, "DIR", "A folder whose tokenizer to copy. Default: one token a byte"},
        {"out", &s.new_model.out, "DIR", "The folder to write"},
    });
    add("Data", {train, eval, generate, inspect}, {
        {"data", &s.data.files, "FILE", "JSON, Parquet, Arrow, CSV, tars, text or token shards: files, folders, or names in the hub cache"},
        {"data-weights", &s.data.weights, "W", "In training, each --data entry's share of the samples. Default: by their sizes", {}, must_match},
        {"columns", &s.data.columns, "KEY=COLUMN", "Read a record's key from another column, as in instruction=question", {}, must_match},
        {"media-root", &s.data.media_roots, "DIR", "Where media paths start, tried in turn. Default: each data file's folder", {}, noted},
        {"chat-template", &s.model.encoding.chat_template, "FILE", "A Jinja template in place of the model's", {}, must_match},
        {"chat-format", one_of_names(s.model.encoding.chat_format, chat_format_names()),
            "", "Or one of these", {}, must_match},
        {"template-var", &s.model.encoding.template_variables, "KEY=VALUE", "Variables for the template, as in enable_thinking=false", {}, must_match},
        {"train-on", one_of(s.model.encoding.train_on, {{"answers", TrainOn::answers}, {"last-answer", TrainOn::last_answer}, {"all", TrainOn::all}}),
            "", "Which tokens of a chat are supervised", {}, must_match},
        {"max-tokens", &s.model.encoding.max_tokens, "N", "Cut longer samples. Default: no cut", {2, 1e9}, noted},
        {"seq-len", &s.data.seq_len, "N", "Join documents, and cut them or token shards to this length", {2, 1e9}, must_match},
        {"max-pixels", &s.model.encoding.max_pixels, "N", "Shrink larger images to this area. Default: the model's", positive, noted},
        {"min-pixels", &s.model.encoding.min_pixels, "N", "Enlarge smaller images to this area. Default: the model's", positive, noted},
        {"bad-samples", bad_samples, "", "Whether an unusable sample stops the run"},
    });
    add("Video", {train, eval, generate, inspect}, {
        {"video-fps", &s.model.encoding.video_fps, "X", "Frames taken from each second. Default: the model's", {1e-6, 1e6}, noted},
        {"video-max-frames", &s.model.encoding.video_max_frames, "N", "Frames taken from one file. Default: the model's", {1, 1e5}, noted},
        {"video-max-pixels", &s.model.encoding.video_max_pixels, "N", "In all of a video's frames. Default: the model's", {1, 1e12}, noted},
        {"video-markers", one_of(s.model.encoding.nested_video_markers, {{"nested", true}, {"flat", false}}),
            "", "As in transformers 5.17, or 4. Default: the model's, or nested", {}, noted},
    });
    add("Loss", {train, eval, inspect}, {
        {"loss", one_of(s.model.loss.kind, {{"sft", LossKind::sft}, {"dpo", LossKind::dpo}}),
            "", "Predict the supervised tokens, or prefer each pair's chosen answer", {}, must_match},
    });
    add("Loss", {train, eval}, {
        {"dpo-beta", &s.model.loss.dpo_beta, "X", "Larger keeps the model nearer to the one that it started from", {1e-6, 1e6}, noted},
    });
    add("Loss", {eval}, {
        {"reference", &s.reference.name, "DIR", "The model that DPO started from. Default: --model without --adapter"},
    });
    add("Training", {train}, {
        {"out", &s.run.out, "DIR", "The run's folder"},
        {"steps", &s.schedule.steps, "N", "The run's length; the data repeats as needed", positive, noted},
        {"epochs", &s.schedule.epochs, "N", "The run's length in passes over the data. Default: 1", {1, 1e6}, noted},
        {"lr", &s.schedule.lr, "X", "Peak learning rate. Default: 1e-5; LoRA, 1e-4; DPO, a tenth of those; scratch, 0.5 / width up to 1e-3; recommender, 0.005", count, noted},
        {"lr-schedule", one_of(s.schedule.shape, {{"constant", LrShape::constant}, {"linear", LrShape::linear}, {"cosine", LrShape::cosine}, {"wsd", LrShape::wsd}}),
            "", "After the warm-up", {}, noted},
        {"min-lr", &s.schedule.min_lr, "X", "Where the decay ends", count, noted},
        {"warmup-steps", &s.schedule.warmup_steps, "N", "Default: 3% of the steps; from scratch, 5%", count, noted},
        {"decay-steps", &s.schedule.decay_steps, "N", "The length of wsd's decay. Default: 20% of the steps", count, noted},
        {"optimizer", one_of(s.model.optimizer, {{"adamw", OptimizerKind::adamw}, {"muon", OptimizerKind::muon}, {"adagrad", OptimizerKind::adagrad}}),
            "", "Default: adamw; recommender, adagrad. muon takes the decoder's matrices, and leaves the rest to AdamW", {}, must_match},
        {"beta1", &s.optimizer.beta1, "X", "AdamW's first moment", beta, noted},
        {"beta2", &s.optimizer.beta2, "X", "AdamW's second moment. Default: 0.999; from scratch, 0.95", beta, noted},
        {"adam-eps", &s.optimizer.adam_eps, "X", "Added after the square root", {1e-30, 1}, noted},
        {"muon-momentum", &s.optimizer.muon_momentum, "X", "Default: 0.95", beta, noted},
        {"adagrad-eps", &s.optimizer.adagrad_eps, "X", "Added after the square root. Default: 1e-8", {1e-30, 1}, noted},
        {"weight-decay", &s.optimizer.weight_decay, "X", "Of matrices only. Default: 0; from scratch, 0.1", count, noted},
        {"grad-clip", &s.optimizer.grad_clip, "X", "The largest gradient norm; 0 for no clipping. Default: 1; recommender, 0", {0, 1e38}, noted},
        {"moe-balance-loss", &s.model.moe_balance_loss, "W", "Weight of the routers' balancing loss", {0, 1e6}, noted},
        {"recompute", one_of(s.layout.recompute, {{"auto", {}}, {"none", Recompute::none}, {"selective", Recompute::selective}, {"full", Recompute::full}}),
            "", "Activations that are made again, not kept; auto is the least that fits"},
        {"save-dtype", dtype_or_auto(s.run.save_dtype), "", "Of OUT/model; auto is the input's, unless that would lose the update", {}, noted},
    });
    add("Checkpoints (a TIME reads as 90, 90s, 30m, 1.5h, 2d or 3:50:00)", {train}, {
        {"save-every", &s.run.save_every, "N", "Save a checkpoint every N steps, and at the last", positive},
        {"save-interval", &s.run.save_interval, "TIME", "Also when the last is this old; 0 for never. Default: 30m", count},
        {"keep", &s.run.keep, "N", "Delete all but the newest N, and the one with the lowest eval loss", positive},
        {"resume", &s.run.resume, "", "Go on from the newest whole checkpoint in --out, or start if there is none"},
        {"time-limit", &s.run.time_limit, "TIME", "Save and stop after this long, as on SIGUSR1", count},
    });
    add("Export", {export_model}, {
        {"checkpoint", &s.export_model.checkpoint, "DIR", "OUT/checkpoints/step-N, or a run's OUT for its newest"},
        {"out", &s.export_model.out, "DIR", "The folder to write"},
        {"adapter", &s.export_model.adapter, "", "Write a LoRA run's adapter, instead of the merged model"},
        {"save-dtype", one_of(s.export_model.save_dtype, {{"auto", std::optional<DType>()}, {"fp32", DType::fp32}, {"bf16", DType::bf16}}),
            "", "Default: as the run would save it"},
        {"model", &s.export_model.model, "DIR", "The run's model, if it has moved. Only tensors that were not trained need it"},
    });
    add("Fine-tuning (parts: vision, merger, embedding, decoder, router, head)", {train}, {
        {"freeze", &s.model.tuning.freeze, "PART", "Leave these parts as they are", {}, must_match},
        {"lr-scale", &s.model.tuning.lr_scale, "PART=X", "Multiply a part's learning rate", {}, noted},
        {"lora-rank", &s.model.tuning.lora_rank, "R", "Train LoRA adapters of this rank, and freeze the rest", {1, 4096}, must_match},
        {"lora-alpha", &s.model.tuning.lora_alpha, "X", "They are scaled by alpha / rank. Default: 2 x rank", {1e-6, 1e6}, must_match},
        {"lora-targets", &s.model.tuning.lora_targets, "NAME", "Parts, modules such as q_proj, all-linear or experts. Default: decoder", {}, must_match},
        {"unfreeze", &s.model.tuning.unfreeze, "PART", "With LoRA, train these parts in full as well", {}, must_match},
    });
    add("Recommenders", {train}, {
        {"table-optimizer", one_of(s.model.tables.row_wise, {{"adagrad", false}, {"rowwise-adagrad", true}}),
            "", "For the tables. Default: rowwise-adagrad", {}, must_match},
    });
    add("Recommenders", {train, eval}, {
        {"shard-table", &s.model.tables.shardings, "GLOB=HOW", "table, row, column or replicate, instead of the planner's choice"},
    });
    add("Evaluation", {train}, {
        {"eval-data", &s.evaluation.files, "FILE", "Data on which to measure the loss during the run"},
        {"eval-split", &s.data.eval_split, "X", "Or hold out this share of --data", {1e-9, 1}, must_match},
        {"eval-every", &s.evaluation.every, "N", "Steps between evaluations. Default: a tenth of the run", positive},
    });
    add("Batches", {train, eval}, {
        {"batch-size", &s.batch.size, "N", "Samples in one step, over all ranks", {1, 1e6}, must_match},
        {"micro-tokens", &s.batch.micro_tokens, "N", "In a micro-batch. Default: up to 2048 (GPU: 16384) x cp x tp", positive, noted},
        {"no-shuffle", &s.batch.no_shuffle, "", "Take the samples in file order", {}, must_match},
    });
    add("Layout (dp x fsdp x cp x tp x pp = ranks; none changes what a step computes)", {train, eval}, {
        {"dp", &s.layout.dp, "N", "Replicas of the parameters", degree},
        {"fsdp", &s.layout.fsdp, "N", "Shards within a replica. Default: what the others leave", positive},
        {"cp", &s.layout.cp, "N", "Ranks that share out a micro-batch's tokens", degree},
        {"tp", &s.layout.tp, "N", "Ranks that share out the decoder's heads, widths and vocabulary", degree},
        {"vision-tp", &s.layout.vision_tp, "N", "Likewise for the ViT; it adds no ranks", degree},
        {"ep", &s.layout.ep, "N", "Ranks that share out the experts; it adds no ranks", degree},
        {"pp", &s.layout.pp, "N", "Pipeline stages", degree},
        {"pp-schedule", one_of(s.layout.pp_schedule, {{"gpipe", Schedule::gpipe}, {"1f1b", Schedule::one_f_one_b}, {"interleaved", Schedule::interleaved}, {"zbv", Schedule::zero_bubble_v}}),
            "", "Their order of work"},
        {"pp-chunks", &s.layout.pp_chunks, "N", "Chunks of the model in a stage. Default: 2 for interleaved and zbv", degree},
        {"place", &s.layout.place, "TOWER=RANKS", "Ranks for the embedding (or sparse), vision or decoder (or dense), as in vision=0-15:4"},
        {"fsdp-weights", one_of(s.layout.keep_weights, {{"regather", false}, {"keep", true}}),
            "", "Gathered for each use, or kept for the step"},
        {"replicate-below", &s.layout.replicate_below, "SIZE", "Keep smaller tensors whole, as in 4MiB. Default: vectors"},
        {"replicate", &s.layout.replicate, "GLOB", "Keep these tensors whole, whatever their size"},
        {"shard", &s.layout.shard, "GLOB", "Shard these tensors, whatever --replicate says"},
    });
    add("The step's graph", {train}, {
        {"graph", &s.watch.graph, "DIR", "Write one step's graph there, as JSON and for Graphviz, Perfetto and Chakra"},
        {"graph-step", &s.watch.graph_step, "N", "Which step. Default: the first", positive},
        {"graph-ranks", &s.watch.graph_ranks, "RANKS", "Only these, as in 0,8-11; also for --log-collectives. Default: all"},
        {"log-collectives", &s.watch.log_collectives, "", "Print each call between ranks as it is made"},
    });
    add("Report", {inspect}, {
        {"show", &s.inspect.show, "N", "Samples to print", count},
        {"color", one_of(s.inspect.color, {{"auto", {}}, {"always", true}, {"never", false}}),
            "", "Highlight the supervised tokens; auto does on a terminal"},
        {"batch-size", &s.batch.size, "N", "For the estimate of packing", {1, 1e6}},
        {"micro-tokens", &s.batch.micro_tokens, "N", "Likewise. Default: 2048", positive},
        {"threads", &s.machine.threads, "N", "Default: all cores", {1, 1024}},
    });
    add("Shards", {prepare}, {
        {"model", &s.model.name, "DIR", "The model that will train on them: a folder, or a name in the local hub cache"},
        {"tokenizer", &s.prepare.tokenizer, "DIR", "Instead of --model, a folder that needs only a tokenizer"},
        {"data", &s.data.files, "FILE", "Records with \"text\", or plain text, in any of the files that train reads"},
        {"columns", &s.data.columns, "KEY=COLUMN", "Read the text from another column, as in text=content"},
        {"out", &s.prepare.out, "DIR", "The folder to write"},
        {"shard-tokens", &s.prepare.shard_tokens, "N", "In each shard", {1, 2e9}},
        {"bad-samples", bad_samples, "", "Whether an unusable record stops the work"},
        {"threads", &s.machine.threads, "N", "Default: all cores", {1, 1024}},
    });
    add("Prompt", {generate}, {
        {"prompt", &s.generate.prompt, "TEXT", "The user's turn. Or give --data, to answer each record's last question"},
        {"batch-size", &s.generate.batch_size, "N", "With --data, the most questions that a rank answers at once", {1, 1e5}},
        {"image", &s.generate.images, "FILE", "Images to put before the text"},
        {"video", &s.generate.videos, "FILE", "Videos to put after the images"},
        {"system", &s.generate.system, "TEXT", "A system turn"},
        {"raw", &s.generate.raw, "", "Continue the text, with no chat round it"},
        {"no-think", &s.generate.no_think, "", "Give a thinking model an empty think block"},
        {"max-new-tokens", &s.generate.max_new_tokens, "N", "The longest answer", {1, 1e7}},
        {"temperature", &s.generate.temperature, "X", "0 always takes the likeliest token", {0, 100}},
        {"top-k", &s.generate.top_k, "N", "Draw from this many tokens; 0 for all", count},
        {"top-p", &s.generate.top_p, "X", "Draw from the likeliest tokens that have this much probability", {0, 1}},
    });
    add("Kernels", {microbench}, {
        {"model", &s.kernels.model, "DIR", "Whose shapes to time: a folder or a preset. Default: Qwen3-VL 2B, 8B and 30B-A3B"},
        {"micro-tokens", &s.kernels.tokens, "N", "Tokens, and patches. Default: 8192 on a GPU, 128 on a CPU", {1, 1 << 17}},
        {"ladder", one_of_names(s.kernels.ladder, {"rmsnorm", "attention", "delta", "experts", "tilings", "all"}),
            "", "Time one kernel from its naive form up, an idea at a time"},
    });
    add("Kernels", {check}, {
        {"sizes", one_of(s.kernels.large_sizes, {{"auto", {}}, {"small", false}, {"all", true}}),
            "", "all adds large cases, as auto does on a full-size GPU"},
    });
    add("Kernels", {check, microbench}, {
        {"kernel", &s.kernels.globs, "GLOB", "Only the kernels with these names"},
        {"dtype", one_of(s.kernels.dtype, {{"fp32", DType::fp32}, {"bf16", DType::bf16}}),
            "", "Only this one"},
    });
    add("Machine", {train, eval, generate, check, microbench}, {
        {"device", device, "", "Where to compute; auto takes a GPU if there is one"},
        {"threads", &s.machine.threads, "N", "For each rank. Default: its share of the host's cores", {1, 1024}},
        {"max-memory", &s.machine.max_memory, "GIB", "For each rank's tensors. Default: its share of the device's", {1e-4, 1e5}},
        {"deterministic", &s.machine.gpu.deterministic, "", "Repeat bit for bit on a GPU, as the CPU always does"},
        {"attention", one_of(s.machine.gpu.attention, {{"auto", AttentionKernels::automatic}, {"cudnn", AttentionKernels::cudnn}, {"native", AttentionKernels::native}}),
            "", "On a GPU: cuDNN's kernels or our own"},
    });
    add("Machine", {train, eval}, {
        {"offload", one_of(s.layout.offload, {{"none", Offload::none}, {"optimizer", Offload::optimizer}, {"all", Offload::all}}),
            "", "Keep the masters and moments, or all the state, in a GPU's host"},
        {"max-host-memory", &s.machine.max_host_memory, "GIB", "For what a rank offloads. Default: its share of the host's", {1e-4, 1e5}},
    });
    add("Machine", {train, eval, generate, check}, {
        {"transport", one_of(s.machine.by_nccl, {{"auto", {}}, {"nccl", true}, {"mpi", false}}),
            "", "Between GPUs; mpi lets ranks share one"},
        {"timeout", &s.machine.timeout, "TIME", "End with a report if the ranks hang for so many seconds; 0 for never", count},
    });
    add("Machine", {train, eval, generate}, {
        {"dtype", dtype_or_auto(s.model.dtype), "", "Of the arithmetic; auto is bf16 on a GPU, fp32 on a CPU", {}, noted},
        {"seed", &s.seed, "N", "For random weights, shuffling and sampling", {0, 9e18}, must_match},
    });
    add("Machine", {train, eval}, {
        {"fp8", &s.model.fp8, "", "FP8 inputs for the decoder layers' dense matmuls. Needs bf16; a CPU imitates it", {}, noted},
    });
    add("Machine", {train}, {
        {"profile", &s.watch.profile, "", "At the end, print a step's time by kernel, beside the device's limits"},
        {"no-check", &s.machine.no_check, "", "Do not check a GPU's kernels and collectives before training"},
    });
    add("Output", {check, microbench}, {
        {"json", &s.kernels.json, "", "Print JSON"},
    });
    add("Output", {eval, inspect}, {
        {"json", &s.json, "", "Print JSON"},
    });
    // clang-format on
    return table;
}

}  // namespace titanite
