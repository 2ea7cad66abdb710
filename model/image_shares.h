// Which of the ViT's ranks encode which images of a micro-batch, and how the features find their tokens.
//
// The ViT works in teams, which are its tensor-parallel groups of --vision-tp ranks. On ranks of their own, the teams
// share out all the images by cost.
// Otherwise an image goes to the least busy team that has a rank in common with those that hold its sample, and so by
// default stays where it is. All this follows from the plan alone.
#pragma once

#include "core/batch_plan.h"
#include "model/config/config.h"
#include "parallel/mesh.h"
#include "parallel/route.h"

namespace titanite {

class ImageShares {
public:
    struct Image {
        int pack;  // among its data rank's
        int data_rank;
        int sample;
        int64_t number;  // in the sample
        Extent tokens;   // in the pack
        int64_t patches;
        int team;
        int64_t first_in_team;
    };

    ImageShares(const BatchPlan& plan, int micro_batch, const Layout& layout, int rank, const VisionConfig& config);

    // Those that this rank's team encodes, in order of data rank and sample.
    std::vector<Image> mine() const;

    // From the teams' tokens, cut evenly among their ranks, to the image tokens that each rank of the first stage has.
    Route route(Group& all) const;

    int64_t tokens_received() const;  // the image tokens that this rank has, on any stage

private:
    void list_images(int pack, const VisionConfig& config);
    void share_among_neighbours();
    void share_by_cost(const VisionConfig& config, Extent halves);
    Cuts cuts_of_pack(int data_rank) const;

    const BatchPlan& plan_;
    int micro_batch_;
    const Layout& layout_;
    int vision_place_;   // both are -1 if it has none
    int decoder_place_;  // within its stage
    bool on_first_stage_;
    std::vector<Image> images_;
    std::vector<int64_t> team_tokens_;
};

}  // namespace titanite
