// How a job's ranks share the work. docs/parallelism.md explains each axis.
//
// Along the ranks tp varies fastest, then cp, fsdp, dp and pp, so that the heaviest traffic stays on one host.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace titanite {

enum class Schedule { gpipe, one_f_one_b, interleaved, zero_bubble_v };

// The model is cut into stages * chunks_per_stage chunks.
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

enum class Recompute { none, selective, full };

// Which parameters stay whole on every rank that holds them.
struct Replication {
    std::optional<int64_t> below_bytes;  // without it, vectors do and matrices do not
    std::vector<std::string> replicate;  // globs of checkpoint names, which beat the size
    std::vector<std::string> shard;      // and these beat those
};

struct Layout {
    int dp = 1;
    int fsdp = 1;
    int cp = 1;
    int tp = 1;
    int ep = 1;
    int vision_tp = 1;
    Pipeline pipeline;
    Recompute recompute = Recompute::none;
    bool keep_weights = false;  // gathered for the whole step, instead of for each use
    Replication replication;

    int sharing_ranks() const { return cp * tp; }  // that work on one micro-batch, each on some of its tokens
    int data_ranks() const { return dp * fsdp; }   // micro-batches side by side
    int stage_ranks() const { return data_ranks() * sharing_ranks(); }
    int ranks() const { return pipeline.stages * stage_ranks(); }

    int stage_of(int rank) const { return rank / stage_ranks(); }
    int data_rank_of(int rank) const { return rank % stage_ranks() / sharing_ranks(); }
    bool has_embedding(int rank) const { return stage_of(rank) == 0; }  // and the vision tower
    bool has_head(int rank) const { return stage_of(rank) == pipeline.stage_of(pipeline.chunks() - 1); }
    bool reads_data(int rank) const { return has_embedding(rank) || has_head(rank); }
};

}  // namespace titanite
