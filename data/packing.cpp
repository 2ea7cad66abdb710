#include "data/packing.h"

#include "core/error.h"
#include "data/media/video.h"

namespace titanite {
namespace {

// M-RoPE: an image that starts at position p gives the token in row r and column c the positions (p, p + r, p + c).
void append_image_tokens(PackedSamples& packed, int32_t position, int32_t rows, int32_t columns) {
    for (int32_t row = 0; row < rows; row++) {
        for (int32_t column = 0; column < columns; column++) {
            packed.image_rows.push_back(static_cast<int32_t>(packed.ids.size()));
            packed.ids.push_back(-1);
            packed.positions.insert(packed.positions.end(), {position, position + row, position + column});
        }
    }
}

// The patches of one token come together, in the order in which ImageProcessor writes their pixels.
void append_patch_places(PackedSamples& packed, Grid grid, int32_t merge) {
    const auto rows = static_cast<int32_t>(grid.rows);
    const auto columns = static_cast<int32_t>(grid.columns);
    for (int32_t top = 0; top < rows; top += merge) {
        for (int32_t left = 0; left < columns; left += merge) {
            for (int32_t inside = 0; inside < merge * merge; inside++) {
                packed.patch_places.insert(packed.patch_places.end(),
                                           {top + inside / merge, left + inside % merge, rows, columns});
            }
        }
    }
    packed.image_offsets.push_back(packed.image_offsets.back() + rows * columns);
}

std::vector<PixelJob> append_images(PackedSamples& packed, const Sample& sample, const ImageProcessor* processor,
                                    const std::set<int64_t>& skipped) {
    std::vector<PixelJob> jobs;
    for (int64_t i = 0; i < std::ssize(sample.images); i++) {
        if (skipped.contains(i)) continue;
        const SampleImage& image = sample.images[i];
        if (jobs.empty() || !image.video || jobs.back().image->video != image.video)
            jobs.push_back({&image, {}, packed.image_offsets.back()});
        jobs.back().pairs.push_back(image.pair);
        append_patch_places(packed, image.grid, static_cast<int32_t>(processor->merge));
    }
    return jobs;
}

// Positions start from 0 in each sample. A text token has the same one three times.
void append_tokens(PackedSamples& packed, const Sample& sample, const ImageProcessor* processor) {
    int32_t position = 0;
    auto image = sample.images.begin();
    for (int64_t token = 0; token < std::ssize(sample.input_ids);) {
        if (image == sample.images.end() || image->first_token != token) {
            packed.ids.push_back(sample.input_ids[token++]);
            packed.positions.insert(packed.positions.end(), 3, position++);
            continue;
        }
        const auto rows = static_cast<int32_t>(image->grid.rows / processor->merge);
        const auto columns = static_cast<int32_t>(image->grid.columns / processor->merge);
        append_image_tokens(packed, position, rows, columns);
        token += rows * columns;
        position += std::max(rows, columns);
        ++image;
    }
    packed.sample_offsets.push_back(static_cast<int32_t>(packed.ids.size()));
}

// This is the shift of the labels: a token is predicted from the row before it. The sample's tokens must come next.
void append_labels(PackedSamples& packed, const Sample& sample) {
    const int32_t start = packed.sample_offsets.back();
    for (int32_t token = 1; token < std::ssize(sample.labels); token++) {
        if (sample.labels[token] == no_label) continue;
        packed.target_rows.push_back(start + token - 1);
        packed.targets.push_back(sample.labels[token]);
    }
}

void append_features(Features& packed, const Features& sample, const SampleParts& parts) {
    const auto append = [](auto& list, const auto& more) { list.insert(list.end(), more.begin(), more.end()); };
    if (parts.tokens) {
        append(packed.labels, sample.labels);
        append(packed.dense, sample.dense);
    }
    if (parts.lookups) {
        append(packed.lengths, sample.lengths);
        append(packed.ids, sample.ids);
    }
}

}  // namespace

void PackedSamples::append(const Sample& sample, const ImageProcessor* processor, int64_t& bytes_read,
                           const SampleParts& parts) {
    for (const PixelJob& job : lay_out(sample, processor, parts)) {
        make_room_for_pixels(*processor);
        decode(job, *processor, bytes_read);
    }
}

std::vector<PixelJob> PackedSamples::lay_out(const Sample& sample, const ImageProcessor* processor,
                                             const SampleParts& parts) {
    EXPECT(processor != nullptr || sample.images.empty());
    if (!sample.features.empty()) {
        append_features(features, sample.features, parts);
        return {};
    }
    for (const Sample& side : sample.sides()) {
        if (parts.lookups) {
            const auto first = lookup_ids.insert(lookup_ids.end(), side.input_ids.begin(), side.input_ids.end());
            for (const SampleImage& image : side.images)
                std::fill_n(first + image.first_token, processor->tokens(image.grid), -1);
        }
        if (parts.tokens) {
            append_labels(*this, side);
            append_tokens(*this, side, processor);
        }
    }
    return append_images(*this, sample, processor, parts.skipped_images);
}

void PackedSamples::make_room_for_pixels(const ImageProcessor& processor) {
    pixels.resize(image_offsets.back() * processor.patch_bytes());
}

void PackedSamples::decode(const PixelJob& job, const ImageProcessor& processor, int64_t& bytes_read) {
    const int64_t each = processor.patch_bytes();
    const std::span<uint8_t> out = std::span(pixels).subspan(job.first_patch * each, job.patches() * each);
    if (job.image->video) return job.image->video->write_pairs(job.pairs, processor, out, bytes_read);
    processor.write_patches(read_image(job.image->source, bytes_read), job.image->grid, out);
}

}  // namespace titanite
