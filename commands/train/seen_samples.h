// A checksum of the samples that a run has trained on. A resume must find those unchanged, but the user may have
// corrected any other, such as the bad line that stopped the run.
#pragma once

#include "data/loader.h"
#include "parallel/comm/world.h"

namespace titanite {

// Every rank must make one. The lowest that has opened the data does the work.
class SeenSamples {
public:
    SeenSamples(const Dataset& dataset, std::optional<uint64_t> shuffle_seed, const World& world);

    bool is_here() const { return is_here_; }

    // Empty on the other ranks. It reads no file, so it holds even if one is gone, and any thread may call it.
    std::string checksum(const DataPosition& position) const;

private:
    const Dataset& dataset_;
    std::optional<uint64_t> shuffle_seed_;
    bool is_here_ = false;
    bool has_records_ = false;        // and not only token shards
    std::vector<std::string> media_;  // for the run's first places: a fingerprint of the sample's images and videos
};

}  // namespace titanite
