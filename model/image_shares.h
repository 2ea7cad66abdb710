// Which of the ViT's ranks encode which images, and how the features find their tokens.
//
// The ViT works in teams of --vision-tp ranks. An image goes to the least busy team that has a rank in common with
// those that hold its sample. So by default it stays where it is. All this follows from the plan alone.
#pragma once

#include "data/packing.h"
#include "parallel/mesh.h"
#include "parallel/route.h"

namespace titanite {

class ImageShares {
public:
    // A token is `patches_per_token` patches.
    ImageShares(const BatchPlan& plan, int micro_batch, const Layout& layout, int rank, int64_t patches_per_token);

    // For the loader: the samples that this rank needs anything of.
    std::vector<std::pair<int, SampleParts>> needs() const;

    std::vector<int64_t> patches_of_my_images() const;

    // From the team's tokens, cut evenly among its ranks, to the image tokens that each of the decoder's ranks has.
    Route route(Group& image_sharing) const;

private:
    struct Image {
        int data_rank;
        int sample;
        int64_t number;  // in the sample
        Extent tokens;   // in the pack
        int team;
        int64_t first_in_team;
    };

    int my_team() const { return place_ / layout_.vision_tp; }

    const BatchPlan& plan_;
    int micro_batch_;
    const Layout& layout_;
    int rank_;
    int64_t patches_per_token_;
    int place_;            // among the neighbours that share images, from whom teams are counted too
    int first_data_rank_;  // of those neighbours
    int data_ranks_;
    std::vector<Image> images_;
    std::vector<int64_t> team_tokens_;
};

}  // namespace titanite
