#include "commands/train/seen_samples.h"

#include "core/checksum.h"

namespace titanite {
namespace {

// Reading all the media again would take as long as the steps did. So many show another folder, or new versions.
constexpr int64_t compared_samples = 256;
constexpr int64_t compared_files = 1024;

std::vector<fs::path> media_files_of(const Record& record) {
    std::vector<fs::path> files;
    for (const Turn& turn : record.turns) {
        for (const Part& part : turn.parts) {
            files.push_back(part.video ? part.video->file.path : part.image.path);
            if (!part.video) continue;
            for (const Media& frame : part.video->frames) files.push_back(frame.path);
        }
    }
    std::erase(files, fs::path());
    return files;
}

}  // namespace

SeenSamples::SeenSamples(const Dataset& dataset, std::optional<uint64_t> shuffle_seed, const World& world)
    : dataset_(dataset), shuffle_seed_(shuffle_seed) {
    const std::vector<int> open = world.all_gather_values(dataset.is_open() ? 1 : 0);
    is_here_ = std::find(open.begin(), open.end(), 1) - open.begin() == world.rank();
    has_records_ = is_here_ && dataset.shard_paths().size() < dataset.paths().size();
    if (!has_records_) return;
    SampleOrder order = dataset.order(shuffle_seed);
    for (int64_t files = 0;
         std::ssize(media_) < std::min(compared_samples, dataset.size()) && files < compared_files;) {
        const int64_t index = order.at(std::ssize(media_));
        try {
            const std::vector<fs::path> paths = media_files_of(dataset.read(index));
            files += std::ssize(paths);
            media_.push_back(fingerprint(paths, 0));
        } catch (const InputError&) {  // the loader will say what is wrong with it
            media_.emplace_back();
        }
    }
}

std::string SeenSamples::checksum(const DataPosition& position) const {
    if (!is_here_) return "";
    std::set<int64_t> skipped;
    for (const DataTally::Skipped& each : position.tally.skipped) skipped.insert(each.index);
    SampleOrder order = dataset_.order(shuffle_seed_);
    uint64_t sum = 0;
    for (int64_t place = 0; has_records_ && place < std::min(position.place, order.first_pass()); place++) {
        const int64_t index = order.at(place);
        const std::string_view media = place < std::ssize(media_) ? std::string_view(media_[place]) : "";
        if (!skipped.contains(index)) sum += Random(dataset_.checksum(index), media).bits(index);
    }
    return fmt::format("{:016x}", sum);
}

}  // namespace titanite
