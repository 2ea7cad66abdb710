// A micro-batch as flat arrays, ready to upload: samples end to end, with no padding.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "data/media/image_processor.h"
#include "data/sample.h"

namespace titanite {

// What a rank needs of a sample. The decoder's ranks and the ViT's share out the work differently.
struct SampleParts {
    bool tokens = true;
    bool lookups = false;  // its ids, for an embedding on ranks of its own
    std::set<int64_t> skipped_images;
};

// An image, or some pairs of one video, whose place in a micro-batch is known but which is yet to be decoded.
struct PixelJob {
    const SampleImage* image;    // the first
    std::vector<int64_t> pairs;  // a video's are decoded together, in one pass through its file
    int64_t first_patch;

    int64_t patches() const { return std::ssize(pairs) * image->grid.patches(); }
};

struct PackedSamples {
    // One entry for each token.
    std::vector<int32_t> ids;        // -1 for an image token, whose row comes from the vision tower
    std::vector<int32_t> positions;  // M-RoPE's position_ids, three each: time, row and column
    // One for each sample, and one more: FlashAttention's cu_seqlens.
    std::vector<int32_t> sample_offsets{0};
    // One for each label.
    std::vector<int32_t> target_rows;  // the token before it, whose output must predict it
    std::vector<int32_t> targets;
    // One for each image token.
    std::vector<int32_t> image_rows;
    // One for each image, and one more: the ViT's cu_seqlens.
    std::vector<int32_t> image_offsets{0};
    // One for each patch.
    std::vector<int32_t> patch_places;  // four each: its row and column, then its image's rows and columns
    std::vector<uint8_t> pixels;        // patch_bytes each

    // Like `ids`, but of the samples whose rows of the embedding this rank looks up for others.
    std::vector<int32_t> lookup_ids;

    // For samples that have no tokens. Their bags go by SampleParts::lookups, and the rest by SampleParts::tokens.
    Features features;

    // Decodes the sample's images, and adds what it reads to `bytes_read`. After an InputError the arrays are not
    // whole. `processor` may be null if the sample has no image.
    void append(const Sample& sample, const ImageProcessor* processor, int64_t& bytes_read,
                const SampleParts& parts = {});

    // The same in three steps, of which the last can be shared among threads. The jobs point into the sample.
    std::vector<PixelJob> lay_out(const Sample& sample, const ImageProcessor* processor, const SampleParts& parts);
    void make_room_for_pixels(const ImageProcessor& processor);
    void decode(const PixelJob& job, const ImageProcessor& processor, int64_t& bytes_read);
};

}  // namespace titanite
