// Which of the ViT's ranks encode which images of a micro-batch, and how the features find their tokens.
//
// The ViT works in TP groups of --vision-tp ranks. On ranks of their own, the TP groups
// share out all the images by cost.
// Otherwise an image goes to the least busy TP group that has a rank in common with those that hold its sample, and so
// by default stays where it is. All this follows from the plan alone.
#pragma once

#include "core/batch_plan.h"
#include "model/config/config.h"
#include "parallel/mesh.h"
#include "parallel/route.h"

namespace titanite {

class ImageShares {
public:
    struct Image {
        int micro_batch;  // among its data rank's
        int data_rank;
        int sample;
        int64_t number;  // in the sample
        Extent tokens;   // in the micro-batch
        int64_t patches;
        int tp_group;
        int64_t first_in_group;
        int64_t repeats_after;  // so many tokens on, the other side of its pair shows it too; or 0
    };

    ImageShares(const BatchPlan& plan, int index, const Layout& layout, int rank, const VisionConfig& config);

    // Those that this rank's TP group encodes, in order of data rank and sample.
    std::vector<Image> mine() const;

    // From the TP groups' tokens, cut evenly among their ranks, to the image tokens that each rank of the first stage
    // has. An image that a pair shows twice is encoded once. If this rank's TP group has one, `sent_rows` is filled
    // with the rows to gather first, so that the route still takes each to one place.
    Route route(Group& all, std::vector<int32_t>& sent_rows) const;

    int64_t tokens_received() const;  // the image tokens that this rank has, on any stage

private:
    void list_images(int micro_batch, const VisionConfig& config);
    void share_among_neighbours();
    void share_by_cost(const VisionConfig& config, Extent halves);
    std::vector<Image> showings() const;  // with the repeats, in the order of their tokens
    Cuts token_cuts(int data_rank) const;

    const BatchPlan& plan_;
    int index_;
    const Layout& layout_;
    int vision_place_;   // both are -1 if it has none
    int decoder_place_;  // within its stage
    bool on_first_stage_;
    std::vector<Image> images_;
    std::vector<int64_t> group_tokens_;
};

}  // namespace titanite
