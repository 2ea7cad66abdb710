#include "model/image_shares.h"

#include <numeric>

#include "model/stages.h"

namespace titanite {

ImageShares::ImageShares(const BatchPlan& plan, int index, const Layout& layout, int rank, const VisionConfig& config)
    : plan_(plan),
      index_(index),
      layout_(layout),
      vision_place_(layout.place_of(Tower::vision, rank)),
      decoder_place_(layout.has(Tower::decoder, rank) ? layout.place_of(Tower::decoder, rank) % layout.stage_ranks()
                                                      : -1),
      on_first_stage_(layout.stage_of(rank) == 0),
      group_tokens_(layout.size_of(Tower::vision) / layout.vision_tp) {
    // The ViT runs both halves of a micro-batch before the decoder starts, so their images are shared out together.
    const std::vector<int64_t>& bounds = plan.halves.bounds;
    const auto end = std::upper_bound(bounds.begin(), bounds.end(), index);
    const Extent halves{*(end - 1), *end - *(end - 1)};
    for (int64_t half = halves.first; half < halves.end(); half++) list_images(static_cast<int>(half), config);
    if (vision_place_ >= 0 || on_first_stage_)
        layout.is_placed(Tower::vision) ? share_by_cost(config, halves) : share_among_neighbours();
    std::erase_if(images_, [&](const Image& image) { return image.micro_batch != index; });
    std::fill(group_tokens_.begin(), group_tokens_.end(), 0);
    for (Image& image : images_) {
        image.first_in_group = group_tokens_[image.tp_group];
        group_tokens_[image.tp_group] += image.tokens.count;
    }
}

void ImageShares::list_images(int micro_batch, const VisionConfig& config) {
    for (int data_rank = 0; data_rank < layout_.data_ranks(); data_rank++) {
        int64_t start = 0;
        for (const int sample : plan_.micro_batches[data_rank][micro_batch].samples) {
            int64_t number = 0;
            for (const ImageShape& image : plan_.samples[sample].images) {
                const Extent tokens{start + image.first_token, image.patches() / (config.merge * config.merge)};
                images_.push_back({micro_batch, data_rank, sample, number++, tokens, image.patches(), 0, 0,
                                   image.repeat_token > 0 ? image.repeat_token - image.first_token : 0});
            }
            start += plan_.samples[sample].tokens;
        }
    }
}

void ImageShares::share_among_neighbours() {
    const int sharing = layout_.sharing_ranks();
    for (Image& image : images_) {
        const auto tp_groups = group_tokens_.begin();
        const auto tp_group =
            std::min_element(tp_groups + image.data_rank * sharing / layout_.vision_tp,
                             tp_groups + divide_up((image.data_rank + 1) * sharing, layout_.vision_tp));
        image.tp_group = static_cast<int>(tp_group - tp_groups);
        *tp_group += image.tokens.count;
    }
}

// The dearest image goes first, to the nearest TP group that it leaves within a fair share: its sample's source rank,
// or else the least busy on that host. If none will do, it goes to the least busy of all.
void ImageShares::share_by_cost(const VisionConfig& config, Extent halves) {
    const auto cost = [&](const Image& image) {
        return static_cast<double>(image.patches) * patch_cost(config, image.patches);
    };
    const auto tp_groups = static_cast<int>(group_tokens_.size());
    std::vector<Image*> order;
    double total = 0;
    for (Image& image : images_) {
        order.push_back(&image);
        total += cost(image);
    }
    if (order.empty()) return;
    std::stable_sort(order.begin(), order.end(),
                     [](const Image* a, const Image* b) { return a->patches > b->patches; });
    const double fair_share = std::max(cost(*order[0]), total / tp_groups) * (1 + 1e-9);

    // Cost grows faster than memory, so a TP group with small images could take more than the memory plan allows for.
    int64_t longest = 0;
    for (const std::vector<MicroBatchShape>& micro_batches : plan_.micro_batches)
        longest = std::max(longest, totals_of(micro_batches, halves).tokens);
    const int64_t room = longest * divide_up(layout_.data_ranks(), tp_groups);

    const std::vector<int> sources = layout_.source_ranks(Tower::vision);
    std::vector<double> load(tp_groups);
    for (Image* image : order) {
        const int client = image->data_rank * layout_.sharing_ranks();
        const int destination = layout_.rank_at(Tower::decoder, client);
        const auto badness = [&](int tp_group) {
            const auto distance =
                layout_.distance(destination, layout_.rank_at(Tower::vision, tp_group * layout_.vision_tp));
            const bool will_do = !distance.first && load[tp_group] + cost(*image) <= fair_share;
            const bool is_source = tp_group == sources[client] / layout_.vision_tp;
            return std::tuple(group_tokens_[tp_group] + image->tokens.count > room, !will_do, !(will_do && is_source),
                              load[tp_group], !is_source, distance);
        };
        for (int tp_group = 1; tp_group < tp_groups; tp_group++) {
            if (badness(tp_group) < badness(image->tp_group)) image->tp_group = tp_group;
        }
        load[image->tp_group] += cost(*image);
        group_tokens_[image->tp_group] += image->tokens.count;
    }
}

std::vector<ImageShares::Image> ImageShares::mine() const {
    std::vector<Image> list;
    std::copy_if(images_.begin(), images_.end(), std::back_inserter(list), [&](const Image& image) {
        return vision_place_ >= 0 && image.tp_group == vision_place_ / layout_.vision_tp;
    });
    return list;
}

std::vector<ImageShares::Image> ImageShares::showings() const {
    std::vector<Image> list = images_;
    for (const Image& image : images_) {
        if (image.repeats_after > 0) list.emplace_back(image).tokens.first += image.repeats_after;
    }
    std::ranges::stable_sort(list, {},
                             [](const Image& image) { return std::pair(image.data_rank, image.tokens.first); });
    return list;
}

Cuts ImageShares::token_cuts(int data_rank) const {
    return Cuts::chunks(plan_.micro_batches[data_rank][index_].tokens, layout_.sharing_ranks());
}

int64_t ImageShares::tokens_received() const {
    const int sharing = layout_.sharing_ranks();
    const Extent my_tokens = token_cuts(decoder_place_ / sharing)[decoder_place_ % sharing];
    int64_t count = 0;
    for (const Image& image : showings())
        count += image.data_rank == decoder_place_ / sharing ? my_tokens.within(image.tokens).count : 0;
    return count;
}

Route ImageShares::route(Group& all, std::vector<int32_t>& sent_rows) const {
    const int sharing = layout_.sharing_ranks();
    const int size = layout_.vision_tp;
    const bool gathers = std::ranges::any_of(mine(), [](const Image& image) { return image.repeats_after > 0; });
    Route route(all);
    const auto send = [&](int receiver, Extent rows) {
        for (int64_t row = rows.first; gathers && row < rows.end(); row++)
            sent_rows.push_back(static_cast<int32_t>(row));
        route.send(layout_.rank_at(Tower::decoder, receiver), {gathers ? route.rows_sent() : rows.first, rows.count});
    };
    for (const Image& image : showings()) {
        const bool may_send = vision_place_ >= 0 && image.tp_group == vision_place_ / size;
        const bool may_receive = on_first_stage_ && image.data_rank == decoder_place_ / sharing;
        if (!may_send && !may_receive) continue;
        const Cuts in_team = Cuts::chunks(group_tokens_[image.tp_group], size);
        const Cuts by_rank = token_cuts(image.data_rank);
        for (int from = 0; from < size; from++) {
            const Extent made =
                in_team[from].within({image.first_in_group, image.tokens.count});  // of the image's tokens
            for (int to = 0; to < sharing; to++) {
                const Extent both = by_rank[to].within(image.tokens).within(made);
                const int sender = image.tp_group * size + from;
                const int receiver = image.data_rank * sharing + to;
                if (both.count == 0) continue;
                const int64_t first = image.first_in_group + made.first + both.first - in_team[from].first;
                if (sender == vision_place_) send(receiver, {first, both.count});
                if (may_receive && receiver == decoder_place_)
                    route.receive(layout_.rank_at(Tower::vision, sender), both.count);
            }
        }
    }
    return route;
}

}  // namespace titanite
