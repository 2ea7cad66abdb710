#include "commands/flags/flags.h"

#include <fmt/format.h>

#include <algorithm>

#include "data/chat/chat_format.h"
#include "model/config/presets.h"
#include "parallel/trace/hardware.h"

namespace titanite {

std::vector<Flag> flags_of(Options& options) {
    using enum Command;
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
    Options& o = options;

    std::vector<std::string> gpus;
    for (const GpuModel& gpu : gpu_models) gpus.emplace_back(gpu.name);
    const Flag::Range figure{1e-6, 1e9};

    // clang-format off
    add("Model", {plan}, {
        {"model", &o.model, "DIR", "A folder, a name in the local hub cache, or a preset. " + presets},
    });
    add("The machine to plan for", {plan}, {
        {"ranks", &o.ranks, "N", "Default: as many as the layout's flags need", {1, most_planned_ranks}},
        {"gpus-per-host", &o.gpus_per_host, "N", "Ranks on a host. Default: 8; for a CPU, all", degree},
        {"gpu", &o.gpu, "", "Default: h100", {}, gpus},
        {"device", &o.device, "", "cpu plans for hosts like this one, and the others for --gpu", {}, {"auto", "cpu", "cuda"}},
        {"tflops", &o.tflops, "X", "A rank's peak TFLOP/s in --dtype, instead of the GPU's", figure},
        {"memory-bandwidth", &o.memory_bandwidth, "GB/S", "Likewise", figure},
        {"link-bandwidth", &o.link_bandwidth, "GB/S", "A rank's, in each direction, within its host", figure},
        {"network-bandwidth", &o.network_bandwidth, "GB/S", "A rank's, in each direction, between hosts", figure},
        {"host-bandwidth", &o.host_bandwidth, "GB/S", "PCIe's, in each direction, for --offload", figure},
        {"link-latency", &o.link_latency, "MICROSECONDS", "Of one hop within a host", count},
        {"network-latency", &o.network_latency, "MICROSECONDS", "Of one hop between hosts", count},
    });
    add("A sample, where there is no --data", {plan}, {
        {"seq-len", &o.seq_len, "N", "Its tokens, those of images included. Default: 2048. With --data, as in train", {2, 1e7}},
        {"images", &o.sample_images, "N", "Default: none, or 1 with --image-size", {0, 1e4}},
        {"image-size", &o.image_size, "WxH", "In pixels, before resizing. Default: 512x512"},
        {"labels", &o.sample_labels, "N", "Its supervised tokens. Default: all the text", positive},
    });
    add("Planning", {plan}, {
        {"auto", &o.search_layouts, "", "Print the fastest layouts that fit. Layout flags that are given stay"},
        {"expert-skew", &o.expert_skew, "X", "For skewed routing: what the busiest rank gets, over an even share", {1, 1e4}},
        {"every-rank", &o.every_rank, "", "Run every rank, even where that is slow"},
        {"json", &o.json, "", "Print JSON"},
    });
    add("Model", {train, eval, generate, inspect}, {
        {"model", &o.model, "DIR", "A Hugging Face folder, or the name of a model in the local hub cache"},
        {"init", &o.init, "", "scratch: random weights, ignoring any in the folder", {}, {"pretrained", "scratch"}},
    });
    add("Model", {train, eval, generate}, {
        {"adapter", &o.adapter_folder, "DIR", "Start from this LoRA adapter, in PEFT's format"},
        {"quantize", &o.quantize, "", "Keep the frozen matrices of the decoder's layers in 4 bits, as QLoRA does", {}, {"none", "nf4"}},
    });
    add("Model", {new_model}, {
        {"model", &o.model, "PRESET", presets},
        {"tokenizer", &o.tokenizer, "DIR", "A folder whose tokenizer to copy. Default: one token a byte"},
        {"out", &o.out, "DIR", "The folder to write"},
    });
    add("Data", {train, eval, generate, inspect}, {
        {"data", &o.data, "FILE", "JSON, Parquet, Arrow, CSV, tars, text or token shards: files, folders, or names in the hub cache"},
        {"data-weights", &o.data_weights, "W", "In training, each --data entry's share of the samples. Default: by their sizes"},
        {"columns", &o.columns, "KEY=COLUMN", "Read a record's key from another column, as in instruction=question"},
        {"media-root", &o.media_roots, "DIR", "Where media paths start, tried in turn. Default: each data file's folder"},
        {"chat-template", &o.chat_template, "FILE", "A Jinja template in place of the model's"},
        {"chat-format", &o.chat_format, "", "Or one of these", {}, chat_format_names()},
        {"template-var", &o.template_variables, "KEY=VALUE", "Variables for the template, as in enable_thinking=false"},
        {"train-on", &o.train_on, "", "Which tokens of a chat are supervised. Default: answers", {}, {"answers", "last-answer", "all"}},
        {"max-tokens", &o.max_tokens, "N", "Cut longer samples. Default: no cut", {2, 1e9}},
        {"seq-len", &o.seq_len, "N", "Join documents, and cut them or token shards to this length", {2, 1e9}},
        {"max-pixels", &o.max_pixels, "N", "Shrink larger images to this area. Default: the model's", positive},
        {"min-pixels", &o.min_pixels, "N", "Enlarge smaller images to this area. Default: the model's", positive},
        {"bad-samples", &o.bad_samples, "", "Whether an unusable sample stops the run", {}, {"stop", "skip"}},
    });
    add("Video", {train, eval, generate, inspect}, {
        {"video-fps", &o.video_fps, "X", "Frames taken from each second. Default: the model's", {1e-6, 1e6}},
        {"video-max-frames", &o.video_max_frames, "N", "Frames taken from one file. Default: the model's", {1, 1e5}},
        {"video-max-pixels", &o.video_max_pixels, "N", "In all of a video's frames. Default: the model's", {1, 1e12}},
        {"video-markers", &o.video_markers, "", "As in transformers 5.17, or 4. Default: the model's, or nested", {}, {"nested", "flat"}},
    });
    add("Training", {train}, {
        {"out", &o.out, "DIR", "The run's folder"},
        {"steps", &o.steps, "N", "The run's length; the data repeats as needed", positive},
        {"epochs", &o.epochs, "N", "The run's length in passes over the data. Default: 1", {1, 1e6}},
        {"lr", &o.lr, "X", "Peak learning rate. Default: 1e-5; LoRA, 1e-4; scratch, 0.5 / width up to 1e-3", count},
        {"lr-schedule", &o.lr_schedule, "", "After the warm-up", {}, {"constant", "linear", "cosine", "wsd"}},
        {"min-lr", &o.min_lr, "X", "Where the decay ends", count},
        {"warmup-steps", &o.warmup_steps, "N", "Default: 3% of the steps; from scratch, 5%", count},
        {"decay-steps", &o.decay_steps, "N", "The length of wsd's decay. Default: 20% of the steps", count},
        {"beta1", &o.beta1, "X", "AdamW's first moment", beta},
        {"beta2", &o.beta2, "X", "AdamW's second moment. Default: 0.999; from scratch, 0.95", beta},
        {"adam-eps", &o.adam_eps, "X", "Added after the square root", {1e-30, 1}},
        {"weight-decay", &o.weight_decay, "X", "Of matrices only. Default: 0; from scratch, 0.1", count},
        {"grad-clip", &o.grad_clip, "X", "The largest gradient norm; 0 for no clipping", {0, 1e38}},
        {"moe-balance-loss", &o.moe_balance_loss, "W", "Weight of the routers' balancing loss", {0, 1e6}},
        {"recompute", &o.recompute, "", "Activations that are made again, not kept; auto is the least that fits", {}, {"auto", "none", "selective", "full"}},
        {"save-dtype", &o.save_dtype, "", "Of OUT/model. Default: auto, the input's unless it would lose the update", {}, {"auto", "fp32", "bf16"}},
    });
    add("Checkpoints (a TIME reads as 90, 90s, 30m, 1.5h, 2d or 3:50:00)", {train}, {
        {"save-every", &o.save_every, "N", "Save a checkpoint every N steps, and at the last", positive},
        {"save-interval", &o.save_interval, "TIME", "Also when the last is this old; 0 for never. Default: 30m", count},
        {"keep", &o.keep, "N", "Delete all but the newest N, and the one with the lowest eval loss", positive},
        {"resume", &o.resume, "", "Go on from the newest whole checkpoint in --out, or start if there is none"},
        {"time-limit", &o.time_limit, "TIME", "Save and stop after this long, as on SIGUSR1", count},
    });
    add("Export", {export_model}, {
        {"checkpoint", &o.checkpoint, "DIR", "OUT/checkpoints/step-N, or a run's OUT for its newest"},
        {"out", &o.out, "DIR", "The folder to write"},
        {"adapter", &o.adapter, "", "Write a LoRA run's adapter, instead of the merged model"},
        {"save-dtype", &o.save_dtype, "", "Default: as the run would save it", {}, {"auto", "fp32", "bf16"}},
        {"model", &o.model, "DIR", "The run's model, if it has moved. Only tensors that were not trained need it"},
    });
    add("Fine-tuning (parts: vision, merger, embedding, decoder, router, head)", {train}, {
        {"freeze", &o.freeze, "PART", "Leave these parts as they are"},
        {"lr-scale", &o.lr_scale, "PART=X", "Multiply a part's learning rate"},
        {"lora-rank", &o.lora_rank, "R", "Train LoRA adapters of this rank, and freeze the rest", {1, 4096}},
        {"lora-alpha", &o.lora_alpha, "X", "They are scaled by alpha / rank. Default: 2 x rank", {1e-6, 1e6}},
        {"lora-targets", &o.lora_targets, "NAME", "Parts, modules such as q_proj, all-linear or experts. Default: decoder"},
        {"unfreeze", &o.unfreeze, "PART", "With LoRA, train these parts in full as well"},
    });
    add("Evaluation", {train}, {
        {"eval-data", &o.eval_data, "FILE", "Data on which to measure the loss during the run"},
        {"eval-split", &o.eval_split, "X", "Or hold out this share of --data", {1e-9, 1}},
        {"eval-every", &o.eval_every, "N", "Steps between evaluations. Default: a tenth of the run", positive},
    });
    add("Batches", {train, eval}, {
        {"batch-size", &o.batch_size, "N", "Samples in one step, over all ranks", {1, 1e6}},
        {"micro-tokens", &o.micro_tokens, "N", "In a micro-batch. Default: up to 2048 (GPU: 16384) x cp x tp", positive},
        {"no-shuffle", &o.no_shuffle, "", "Take the samples in file order"},
    });
    add("Layout (dp x fsdp x cp x tp x pp = ranks; none changes what a step computes)", {train, eval}, {
        {"dp", &o.dp, "N", "Replicas of the parameters", degree},
        {"fsdp", &o.fsdp, "N", "Shards within a replica. Default: what the others leave", positive},
        {"cp", &o.cp, "N", "Ranks that share out a micro-batch's tokens", degree},
        {"tp", &o.tp, "N", "Ranks that share out the decoder's heads, widths and vocabulary", degree},
        {"vision-tp", &o.vision_tp, "N", "Likewise for the ViT; it adds no ranks", degree},
        {"ep", &o.ep, "N", "Ranks that share out the experts; it adds no ranks", degree},
        {"pp", &o.pp, "N", "Pipeline stages", degree},
        {"pp-schedule", &o.pp_schedule, "", "Their order of work", {}, {"gpipe", "1f1b", "interleaved", "zbv"}},
        {"pp-chunks", &o.pp_chunks, "N", "Chunks of the model in a stage. Default: 2 for interleaved and zbv", degree},
        {"place", &o.place, "TOWER=RANKS", "Ranks for the embedding, vision or decoder, as in vision=0-15:4"},
        {"fsdp-weights", &o.fsdp_weights, "", "Gathered for each use, or kept for the step", {}, {"regather", "keep"}},
        {"replicate-below", &o.replicate_below, "SIZE", "Keep smaller tensors whole, as in 4MiB. Default: vectors"},
        {"replicate", &o.replicate, "GLOB", "Keep these tensors whole, whatever their size"},
        {"shard", &o.shard, "GLOB", "Shard these tensors, whatever --replicate says"},
    });
    add("The step's graph", {train}, {
        {"graph", &o.graph, "DIR", "Write one step's graph there, as JSON and for Graphviz, Perfetto and Chakra"},
        {"graph-step", &o.graph_step, "N", "Which step. Default: the first", positive},
        {"graph-ranks", &o.graph_ranks, "RANKS", "Only these, as in 0,8-11; also for --log-collectives. Default: all"},
        {"log-collectives", &o.log_collectives, "", "Print each call between ranks as it is made"},
    });
    add("Report", {inspect}, {
        {"show", &o.show, "N", "Samples to print", count},
        {"color", &o.color, "", "Highlight the supervised tokens; auto does on a terminal", {}, {"auto", "always", "never"}},
        {"batch-size", &o.batch_size, "N", "For the estimate of packing", {1, 1e6}},
        {"micro-tokens", &o.micro_tokens, "N", "Likewise. Default: 2048", positive},
        {"threads", &o.threads, "N", "Default: all cores", {1, 1024}},
    });
    add("Shards", {prepare}, {
        {"model", &o.model, "DIR", "The model that will train on them: a folder, or a name in the local hub cache"},
        {"tokenizer", &o.tokenizer, "DIR", "Instead of --model, a folder that needs only a tokenizer"},
        {"data", &o.data, "FILE", "Records with \"text\", or plain text, in any of the files that train reads"},
        {"columns", &o.columns, "KEY=COLUMN", "Read the text from another column, as in text=content"},
        {"out", &o.out, "DIR", "The folder to write"},
        {"shard-tokens", &o.shard_tokens, "N", "In each shard", {1, 2e9}},
        {"bad-samples", &o.bad_samples, "", "Whether an unusable record stops the work", {}, {"stop", "skip"}},
        {"threads", &o.threads, "N", "Default: all cores", {1, 1024}},
    });
    add("Prompt", {generate}, {
        {"prompt", &o.prompt, "TEXT", "The user's turn"},
        {"image", &o.images, "FILE", "Images to put before the text"},
        {"video", &o.videos, "FILE", "Videos to put after the images"},
        {"system", &o.system, "TEXT", "A system turn"},
        {"raw", &o.raw, "", "Continue the text, with no chat round it"},
        {"no-think", &o.no_think, "", "Give a thinking model an empty think block"},
        {"max-new-tokens", &o.max_new_tokens, "N", "The longest answer", {1, 1e7}},
        {"temperature", &o.temperature, "X", "0 always takes the likeliest token", {0, 100}},
        {"top-k", &o.top_k, "N", "Draw from this many tokens; 0 for all", count},
        {"top-p", &o.top_p, "X", "Draw from the likeliest tokens that have this much probability", {0, 1}},
    });
    add("Kernels", {microbench}, {
        {"model", &o.model, "DIR", "Whose shapes to time: a folder or a preset. Default: Qwen3-VL 2B, 8B and 30B-A3B"},
        {"micro-tokens", &o.micro_tokens, "N", "Tokens, and patches. Default: 8192 on a GPU, 128 on a CPU", {1, 1 << 17}},
        {"ladder", &o.ladder, "", "Time one kernel from its naive form up, an idea at a time", {}, {"rmsnorm", "attention", "delta", "experts", "tilings", "all"}},
    });
    add("Kernels", {check}, {
        {"sizes", &o.sizes, "", "all adds large cases, as auto does on a full-size GPU", {}, {"auto", "small", "all"}},
    });
    add("Kernels", {check, microbench}, {
        {"kernel", &o.kernels, "GLOB", "Only the kernels with these names"},
        {"dtype", &o.only_dtype, "", "Only this one", {}, {"fp32", "bf16"}},
    });
    add("Machine", {train, eval, generate, check, microbench}, {
        {"device", &o.device, "", "Where to compute; auto takes a GPU if there is one", {}, {"auto", "cpu", "cuda"}},
        {"threads", &o.threads, "N", "For each rank. Default: its share of the host's cores", {1, 1024}},
        {"max-memory", &o.max_memory, "GIB", "For each rank's tensors. Default: its share of the device's", {1e-4, 1e5}},
        {"deterministic", &o.deterministic, "", "Repeat bit for bit on a GPU, as the CPU always does"},
        {"attention", &o.attention, "", "On a GPU: cuDNN's kernels or our own", {}, {"auto", "cudnn", "native"}},
    });
    add("Machine", {train, eval}, {
        {"offload", &o.offload, "", "Keep the masters and moments, or all the state, in a GPU's host", {}, {"none", "optimizer", "all"}},
        {"max-host-memory", &o.max_host_memory, "GIB", "For what a rank offloads. Default: its share of the host's", {1e-4, 1e5}},
    });
    add("Machine", {train, eval, generate, check}, {
        {"transport", &o.transport, "", "Between GPUs; mpi lets ranks share one", {}, {"auto", "nccl", "mpi"}},
        {"timeout", &o.timeout, "TIME", "End with a report if the ranks hang for so many seconds; 0 for never", count},
    });
    add("Machine", {train, eval, generate}, {
        {"dtype", &o.dtype, "", "Of the arithmetic; auto is bf16 on a GPU, fp32 on a CPU", {}, {"auto", "fp32", "bf16"}},
        {"seed", &o.seed, "N", "For random weights, shuffling and sampling", {0, 9e18}},
    });
    add("Machine", {train, eval}, {
        {"fp8", &o.fp8, "", "FP8 inputs for the decoder layers' dense matmuls. Needs bf16; a CPU imitates it"},
    });
    add("Machine", {train}, {
        {"profile", &o.profile, "", "At the end, print a step's time by kernel, beside the device's limits"},
        {"no-check", &o.no_check, "", "Do not check a GPU's kernels and collectives before training"},
    });
    add("Output", {eval, inspect, check, microbench}, {
        {"json", &o.json, "", "Print JSON"},
    });
    // clang-format on
    return table;
}

}  // namespace titanite
