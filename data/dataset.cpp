#include "data/dataset.h"

#include "core/error.h"

namespace titanite {

Dataset::Dataset(const std::vector<fs::path>& files_and_folders, const fs::path& media_root,
                 const std::optional<Joining>& joining)
    : files_(std::make_shared<DataFiles>(files_and_folders, media_root, joining.has_value())) {
    if (joining) {
        stream_ = std::make_shared<TokenStream>(*files_, *joining);
    } else if (const std::optional<fs::path> shard = files_->first_shard()) {
        throw InputError("{}: a token shard has no samples of its own; give their length, as in --seq-len 1024",
                         shard->string());
    }
    size_ = stream_ ? stream_->size() : files_->size();
}

Place Dataset::place(int64_t index) const {
    if (!is_open()) return {"the data's record", index + 1};
    return stream_ ? stream_->place(index) : files_->place(index);
}

}  // namespace titanite
