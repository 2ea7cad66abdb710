#include "model/image_shares.h"

#include <numeric>

namespace titanite {

ImageShares::ImageShares(const BatchPlan& plan, int micro_batch, const Layout& layout, int rank,
                         int64_t patches_per_token)
    : plan_(plan), micro_batch_(micro_batch), layout_(layout), rank_(rank), patches_per_token_(patches_per_token) {
    const int sharing = layout.sharing_ranks();
    const int neighbours = std::lcm(sharing, layout.vision_tp);
    place_ = rank % neighbours;
    first_data_rank_ = layout.data_rank_of(rank - place_);
    data_ranks_ = neighbours / sharing;
    team_tokens_.resize(neighbours / layout.vision_tp);

    for (int data_rank = 0; data_rank < data_ranks_; data_rank++) {
        const auto first_team = team_tokens_.begin() + data_rank * sharing / layout.vision_tp;
        const auto end_team = team_tokens_.begin() + divide_up((data_rank + 1) * sharing, layout.vision_tp);
        int64_t start = 0;
        for (const int sample : plan.packs[first_data_rank_ + data_rank][micro_batch].samples) {
            int64_t number = 0;
            for (const ImageShape& image : plan.samples[sample].images) {
                const auto team = std::min_element(first_team, end_team);
                const Extent tokens{start + image.first_token, image.patches() / patches_per_token};
                images_.push_back(
                    {data_rank, sample, number++, tokens, static_cast<int>(team - team_tokens_.begin()), *team});
                *team += tokens.count;
            }
            start += plan.samples[sample].tokens;
        }
    }
}

std::vector<std::pair<int, SampleParts>> ImageShares::needs() const {
    std::vector<std::pair<int, SampleParts>> list;
    auto image = images_.begin();
    for (int data_rank = first_data_rank_; data_rank < first_data_rank_ + data_ranks_; data_rank++) {
        for (const int sample : plan_.packs[data_rank][micro_batch_].samples) {
            SampleParts parts{.tokens = data_rank == layout_.data_rank_of(rank_)};
            for (; image != images_.end() && image->sample == sample; ++image) {
                if (image->team != my_team() || !layout_.has_embedding(rank_))
                    parts.skipped_images.insert(image->number);
            }
            if (parts.tokens || parts.skipped_images.size() < plan_.samples[sample].images.size())
                list.emplace_back(sample, std::move(parts));
        }
    }
    return list;
}

std::vector<int64_t> ImageShares::patches_of_my_images() const {
    std::vector<int64_t> patches;
    for (const Image& image : images_) {
        if (image.team == my_team()) patches.push_back(image.tokens.count * patches_per_token_);
    }
    return patches;
}

Route ImageShares::route(Group& image_sharing) const {
    const int sharing = layout_.sharing_ranks();
    Route route(image_sharing);
    for (const Image& image : images_) {
        const Cuts in_team = Cuts::even(team_tokens_[image.team], layout_.vision_tp);
        const Cuts in_pack = Cuts::even(plan_.packs[first_data_rank_ + image.data_rank][micro_batch_].tokens, sharing);
        for (int from = 0; from < layout_.vision_tp; from++) {
            const Extent made =
                in_team[from].within({image.first_in_team, image.tokens.count});  // of the image's tokens
            for (int to = 0; to < sharing; to++) {
                const Extent both = in_pack[to].within(image.tokens).within(made);
                const int sender = image.team * layout_.vision_tp + from;
                const int receiver = image.data_rank * sharing + to;
                if (both.count == 0) continue;
                const int64_t first = image.first_in_team + made.first + both.first - in_team[from].first;
                if (sender == place_) route.send(receiver, {first, both.count});
                if (receiver == place_) route.receive(sender, both.count);
            }
        }
    }
    return route;
}

}  // namespace titanite
