// How a job's ranks share the work. docs/parallelism.md explains each axis.
//
// A model is three towers, and each has a list of ranks. A rank's index in such a list is its place there. Along the
// decoder's places tp varies fastest, then cp, fsdp, dp and pp, so that the heaviest traffic stays on one host.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/batch_plan.h"

namespace titanite {

enum class Tower { embedding, vision, decoder };
constexpr std::array<Tower, 3> towers{Tower::embedding, Tower::vision, Tower::decoder};
const char* name_of(Tower tower);

enum class Schedule { gpipe, one_f_one_b, interleaved, zero_bubble_v };

// The model is cut into stages * chunks_per_stage chunks, which Megatron calls virtual stages.
struct Pipeline {
    int stages = 1;
    int chunks_per_stage = 1;
    Schedule schedule = Schedule::one_f_one_b;

    int chunks() const { return stages * chunks_per_stage; }

    // Chunks go round the stages, except in the V, where they go out and come back.
    int stage_of(int chunk) const {
        return schedule == Schedule::zero_bubble_v && chunk >= stages ? chunks() - 1 - chunk : chunk % stages;
    }
};

// What a GPU keeps in its host's memory: the masters and moments, or those and the sharded weights and gradients too.
enum class Offload { none, optimizer, all };

// Which parameters stay whole on every rank that holds them.
struct Replication {
    std::optional<int64_t> below_bytes;  // without it, vectors do and matrices do not
    std::vector<std::string> replicate;  // globs of checkpoint names, which beat the size
    std::vector<std::string> shard;      // and these beat those
};

struct Layout {
    int dp = 1;         // data parallelism with whole copies, as in DDP
    int fsdp = 1;       // data parallelism with sharded parameters, gradients and moments (ZeRO-3). With dp, HSDP
    int cp = 1;         // context parallelism: model/layers/head_exchange.h
    int tp = 1;         // tensor and sequence parallelism: parallel/split.h
    int ep = 1;         // expert parallelism, among a stage's ranks: model/layers/experts.h
    int vision_tp = 1;  // tp for the ViT, among its own ranks
    Pipeline pipeline;  // pp: parallel/schedule.h
    Recompute recompute = Recompute::none;
    bool keep_weights = false;  // gathered for the whole step, not for each use: reshard_after_forward=False
    Replication replication;
    Offload offload = Offload::none;  // parallel/optim/offload.h

    // Without a list, the decoder has ranks 0, 1, 2 and so on, and another tower has the decoder's first stage.
    std::array<std::vector<int>, towers.size()> lists;
    std::vector<int> hosts;  // a number for each rank's; without any, all are on one
    bool with_vision = true;
    bool with_muon = false;    // whose matrices travel between all the ranks that share them
    bool with_tables = false;  // sparse ones, which the embedding's ranks share out even if they are not placed

    int sharing_ranks() const { return cp * tp; }  // that work on one micro-batch, each on some of its tokens
    int data_ranks() const { return dp * fsdp; }   // micro-batches side by side
    int stage_ranks() const { return data_ranks() * sharing_ranks(); }
    int ranks() const;  // of the whole job

    // Whether a micro-batch runs as two halves, which hide each other's traffic: see interleaving.h.
    bool interleaves() const { return tp > 1 || cp > 1 || ep > 1 || vision_tp > 1; }

    const std::vector<int>& list_of(Tower tower) const { return lists[static_cast<int>(tower)]; }
    bool is_placed(Tower tower) const { return !list_of(tower).empty(); }
    bool any_placed() const;
    bool exchanges_lookups() const { return is_placed(Tower::embedding) || with_tables; }
    Tower placement_of(Tower tower) const { return is_placed(tower) ? tower : Tower::decoder; }  // whose list it uses
    int size_of(Tower tower) const;
    int rank_at(Tower tower, int place) const;
    int place_of(Tower tower, int rank) const;  // -1 if it has none
    bool has(Tower tower, int rank) const { return place_of(tower, rank) >= 0; }

    // Whether a tower has ranks that would be idle while the decoder's first stage computes.
    bool works_ahead(Tower tower) const;

    // Both are -1 outside the decoder.
    int stage_of(int rank) const;
    int data_rank_of(int rank) const;

    bool has_head(int rank) const { return stage_of(rank) == pipeline.stage_of(pipeline.chunks() - 1); }
    bool reads_data(int rank) const;
    std::string role_of(int rank) const;

    // Orders the ranks that one could talk to: itself, then those on its host, then the rest, each by their numbers.
    std::pair<bool, int> distance(int from, int to) const;

    // For each place in the decoder's first stage, the place in `tower` that is beside it. A host's ranks in the tower
    // share out that host's in the decoder evenly, and then those of hosts that have none.
    std::vector<int> source_ranks(Tower tower) const;
};

}  // namespace titanite
