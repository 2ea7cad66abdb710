#include "data/packing.h"

#include "core/error.h"
#include "data/media/video.h"

namespace titanite {
namespace {

// M-RoPE: an image that starts at position p gives the token in row r and column c the positions (p, p + r, p + c).
void append_image_tokens(PackedSamples& pack, int32_t position, int32_t rows, int32_t columns) {
    for (int32_t row = 0; row < rows; row++) {
        for (int32_t column = 0; column < columns; column++) {
            pack.image_rows.push_back(static_cast<int32_t>(pack.ids.size()));
            pack.ids.push_back(-1);
            pack.positions.insert(pack.positions.end(), {position, position + row, position + column});
        }
    }
}

// The patches of one token come together, in the order in which ImageProcessor writes their pixels.
void append_patch_places(PackedSamples& pack, Grid grid, int32_t merge) {
    const auto rows = static_cast<int32_t>(grid.rows);
    const auto columns = static_cast<int32_t>(grid.columns);
    for (int32_t top = 0; top < rows; top += merge) {
        for (int32_t left = 0; left < columns; left += merge) {
            for (int32_t inside = 0; inside < merge * merge; inside++) {
                pack.patch_places.insert(pack.patch_places.end(),
                                         {top + inside / merge, left + inside % merge, rows, columns});
            }
        }
    }
    pack.image_offsets.push_back(pack.image_offsets.back() + rows * columns);
}

// The pairs of one video are decoded together, in one pass through its file.
void append_images(PackedSamples& pack, const std::vector<const SampleImage*>& images, const ImageProcessor& processor,
                   int64_t& bytes_read) {
    for (auto next = images.begin(); next != images.end();) {
        const SampleImage& first = **next;
        std::vector<int64_t> pairs;
        do {
            pairs.push_back((*next++)->pair);
            append_patch_places(pack, first.grid, static_cast<int32_t>(processor.merge));
        } while (first.video && next != images.end() && (*next)->video == first.video);

        const int64_t bytes = std::ssize(pairs) * first.grid.patches() * processor.patch_bytes();
        pack.pixels.resize(pack.pixels.size() + bytes);
        const std::span<uint8_t> out = std::span(pack.pixels).last(bytes);
        if (first.video) {
            first.video->write_pairs(pairs, processor, out, bytes_read);
        } else {
            processor.write_patches(read_image(first.source, bytes_read), first.grid, out);
        }
    }
}

// Positions start from 0 in each sample. A text token has the same one three times.
void append_tokens(PackedSamples& pack, const Sample& sample, const ImageProcessor* processor) {
    int32_t position = 0;
    auto image = sample.images.begin();
    for (int64_t token = 0; token < std::ssize(sample.input_ids);) {
        if (image == sample.images.end() || image->first_token != token) {
            pack.ids.push_back(sample.input_ids[token++]);
            pack.positions.insert(pack.positions.end(), 3, position++);
            continue;
        }
        const auto rows = static_cast<int32_t>(image->grid.rows / processor->merge);
        const auto columns = static_cast<int32_t>(image->grid.columns / processor->merge);
        append_image_tokens(pack, position, rows, columns);
        token += rows * columns;
        position += std::max(rows, columns);
        ++image;
    }
    pack.sample_offsets.push_back(static_cast<int32_t>(pack.ids.size()));
}

// This is the shift of the labels: a token is predicted from the row before it. The sample's tokens must come next.
void append_labels(PackedSamples& pack, const Sample& sample) {
    const int32_t start = pack.sample_offsets.back();
    for (int32_t token = 1; token < std::ssize(sample.labels); token++) {
        if (sample.labels[token] == no_label) continue;
        pack.target_rows.push_back(start + token - 1);
        pack.targets.push_back(sample.labels[token]);
    }
}

}  // namespace

void PackedSamples::append(const Sample& sample, const ImageProcessor* processor, int64_t& bytes_read,
                           const SampleParts& parts) {
    EXPECT(processor != nullptr || sample.images.empty());
    std::vector<const SampleImage*> wanted;
    for (int64_t i = 0; i < std::ssize(sample.images); i++) {
        if (!parts.skipped_images.contains(i)) wanted.push_back(&sample.images[i]);
    }
    if (!wanted.empty()) append_images(*this, wanted, *processor, bytes_read);
    if (parts.lookups) {
        const auto first = lookup_ids.insert(lookup_ids.end(), sample.input_ids.begin(), sample.input_ids.end());
        for (const SampleImage& image : sample.images)
            std::fill_n(first + image.first_token, processor->tokens(image.grid), -1);
    }
    if (!parts.tokens) return;
    append_labels(*this, sample);
    append_tokens(*this, sample, processor);
}

}  // namespace titanite
