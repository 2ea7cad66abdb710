#include "data/dataset.h"

#include <cmath>

#include "core/error.h"

namespace titanite {

Dataset::Dataset(const std::vector<fs::path>& files_and_folders, const RecordRules& rules,
                 const std::optional<Joining>& joining)
    : files_(std::make_shared<DataFiles>(files_and_folders, rules, joining.has_value())) {
    if (joining) {
        stream_ = std::make_shared<TokenStream>(*files_, *joining);
    } else if (const std::vector<fs::path> shards = files_->shard_paths(); !shards.empty()) {
        throw InputError("{}: a token shard has no samples of its own; give their length, as in --seq-len 1024",
                         shards[0].string());
    }
    size_ = stream_ ? stream_->size() : files_->size();
}

Dataset Dataset::holding_out(double share) const {
    Dataset rest = *this;
    rest.split_.emplace(size_, std::max<int64_t>(1, std::llround(share * static_cast<double>(size_))));
    rest.size_ = rest.split_->kept();
    if (rest.size_ < 1) throw InputError("--eval-split {} leaves no sample to train on, of {}", share, size_);
    return rest;
}

Dataset Dataset::held_out() const {
    Dataset held = *this;
    held.is_held_out_ = true;
    held.parts_.clear();
    held.size_ = split_->held();
    return held;
}

int64_t Dataset::samples_before(size_t file) const {
    const int64_t entry = files_->first_entry(file);
    if (!stream_) return entry;
    return count_leading(stream_->size(), [&](int64_t sample) { return stream_->first_entry(sample) < entry; });
}

void Dataset::mix(std::span<const int64_t> ends, std::span<const double> weights) {
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    int64_t first = 0;
    for (size_t part = 0; part < ends.size(); part++) {
        const int64_t end = count_leading(size_, [&](int64_t index) { return among_all(index) < ends[part]; });
        if (end == first) {
            throw InputError(
                "--data-weights: entry {} of --data is so small that --seq-len or --eval-split leaves it no sample",
                part + 1);
        }
        parts_.push_back({end - std::exchange(first, end), weights[part] / total});
    }
}

SampleOrder Dataset::order(std::optional<uint64_t> shuffle_seed) const {
    return {parts_.empty() ? std::vector{DataPart{size_}} : parts_, shuffle_seed};
}

int64_t Dataset::among_all(int64_t index) const {
    return !split_ ? index : is_held_out_ ? split_->held_at(index) : split_->kept_at(index);
}

Place Dataset::place(int64_t index) const {
    if (!is_open()) return {"the data's record", among_all(index) + 1};
    return stream_ ? stream_->place(among_all(index)) : files_->place(among_all(index));
}

uint64_t Dataset::checksum(int64_t index) const {
    return stream_ ? stream_->checksum(among_all(index)) : files_->checksum(among_all(index));
}

Record Dataset::read(int64_t index) const {
    return stream_ ? stream_->read(among_all(index)) : files_->read(among_all(index));
}

}  // namespace titanite
