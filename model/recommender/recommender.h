// DLRM and DLRM-DCNv2, as TorchRec computes them. docs/recommenders.md is their manual.
//
//     bags of ids -> tables -----------v                         the sparse tower (Tower::embedding)
//     dense features -> bottom MLP -> interaction -> top MLP     the dense tower (Tower::decoder)
//
// The dense tower is data-parallel. Each of its ranks is served by one rank of the sparse tower: itself, unless the
// tables are placed. Only those two exchange its pooled vectors and their gradients.
#pragma once

#include "model/memory.h"

namespace titanite {

std::unique_ptr<Network> make_recommender(Parameters& parameters, const ModelSpec& spec);

// With bags of the tables' mean sizes.
SampleShape typical_sample(const RecommenderConfig& config);

// As find_memory_limit(), which takes memory to go by tokens. Here it goes by samples, and the tables' gradients are
// kept for the whole batch.
MemoryCheck find_recommender_limit(const ModelSpec& spec, const Layout& layout, int rank, const Imitation& imitation,
                                   int64_t room, int64_t batch_size);

// The planner's choice, for people to read.
std::string describe_tables(const RecommenderConfig& config, const Layout& layout);

}  // namespace titanite
