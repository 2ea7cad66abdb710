#include "commands/data_summary.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "commands/setup/memory_check.h"
#include "core/text.h"
#include "data/media/video.h"
#include "data/sample_order.h"

namespace titanite {
namespace {

constexpr size_t places_named = 5;
constexpr int64_t bar_width = 40;
constexpr int64_t samples_packed = 100'000;

int64_t area(const SampleImage& image) { return image.size.width * image.size.height; }

// Of the image, or of the whole video that it is a pair of.
int64_t tokens_of(const SampleImage& image, const ImageProcessor& processor) {
    return processor.tokens(image.grid) * (image.video ? image.video->pairs() : 1);
}

std::string percent(int64_t part, int64_t whole) {
    return fmt::format("{:.1f}%", 100 * static_cast<double>(part) / static_cast<double>(whole));
}

// Lengths spread over orders of magnitude, so each row ends at twice the last.
std::string histogram(const std::vector<int64_t>& sorted) {
    std::vector<std::pair<int64_t, int64_t>> rows;  // the longest that it takes, and how many it has
    int64_t tallest = 0;
    auto most = static_cast<int64_t>(std::bit_ceil<uint64_t>(sorted.front()));
    for (auto first = sorted.begin(); first != sorted.end(); most *= 2) {
        const auto end = std::upper_bound(first, sorted.end(), most);
        tallest = std::max(tallest, rows.emplace_back(most, end - first).second);
        first = end;
    }
    std::string text;
    for (const auto& [longest, count] : rows) {
        text += fmt::format("{:>9} to {:<9} {:>11} ", format_count(longest / 2 + 1), format_count(longest),
                            format_count(count));
        for (int64_t drawn = 0; drawn * tallest < count * bar_width; drawn++) text += "█";
        text += "\n";
    }
    return text;
}

}  // namespace

std::string describe_resizing(const SampleImage& image, const ImageProcessor& processor) {
    const std::string frames = image.video ? count_of(image.video->frames(), "frame") + " of " : "";
    return fmt::format("{}{}x{} → {}x{}, {}", frames, image.size.width, image.size.height,
                       image.grid.columns * processor.patch, image.grid.rows * processor.patch,
                       count_of(tokens_of(image, processor), "token"));
}

void DataSummary::Finding::add(int64_t index) {
    count++;
    if (first_few.size() < places_named) first_few.push_back(index);
}

void DataSummary::add(int64_t index, const Sample& sample) {
    const SampleShape shape = sample.shape();
    lengths_.push_back(shape.tokens);
    labels_ += shape.labels;
    cut_tokens_ += sample.cut;
    if (sample.cut > 0) cut_.add(index);
    if (shape.labels == 0) unlabelled_.add(index);
    for (const std::string& warning : sample.warnings) warnings_[warning].add(index);
    for (const SampleImage& image : sample.images) {
        const ImageProcessor& processor = *encoder_.options().images;
        if (image.pair > 0) continue;
        if (image.video) {
            if (videos_++ == 0 || tokens_of(image, processor) > tokens_of(largest_video_, processor))
                largest_video_ = image;
            video_tokens_ += tokens_of(image, processor);
            continue;
        }
        if (images_ == 0 || area(image) < area(smallest_)) smallest_ = image;
        if (area(image) > area(largest_)) largest_ = image;
        images_++;
        image_tokens_ += processor.tokens(image.grid);
        shrunk_ += area(image) > processor.max_pixels ? 1 : 0;
        enlarged_ += area(image) < processor.min_pixels ? 1 : 0;
    }
}

std::string DataSummary::text(int64_t bad_samples) const {
    const int64_t tokens = std::accumulate(lengths_.begin(), lengths_.end(), int64_t{0});
    std::string text = fmt::format("{}, {}, {} supervised, {}\n", count_of(samples(), "sample"),
                                   count_of(tokens, "token"), format_count(labels_), count_of(images_, "image"));
    text += lengths_text() + images_text() + videos_text() + packing_text();
    text += fmt::format("cut: {}, without a supervised token: {}, {}: {}\n", cut_.count, unlabelled_.count,
                        skips_ ? "skipped as bad" : "bad", bad_samples);
    if (cut_.count > 0) text += "--max-tokens cuts " + count_of(cut_tokens_, "token") + " off" + text_of(cut_);
    if (unlabelled_.count > 0) text += "no token is supervised in" + text_of(unlabelled_);
    for (const auto& [warning, finding] : warnings_) text += warning + ", in" + text_of(finding);
    return text;
}

std::string DataSummary::text_of(const Finding& finding) const {
    std::string text = fmt::format(" {}:\n", count_of(finding.count, "sample"));
    for (const int64_t index : finding.first_few) text += "  " + dataset_.place(index).text() + "\n";
    const int64_t more = finding.count - std::ssize(finding.first_few);
    return more == 0 ? text : text + fmt::format("  and {} more, which --json shows\n", format_count(more));
}

std::string DataSummary::lengths_text() const {
    std::vector<int64_t> sorted = lengths_;
    std::sort(sorted.begin(), sorted.end());
    return fmt::format("tokens in a sample: least {}, median {}, most {}; 99% have up to {}\n{}", sorted.front(),
                       sorted[sorted.size() / 2], sorted.back(), sorted[(sorted.size() * 99 + 99) / 100 - 1],
                       histogram(sorted));
}

std::string DataSummary::images_text() const {
    if (images_ == 0) return "";
    const ImageProcessor& processor = *encoder_.options().images;
    return fmt::format(
        "images: {}; {} over --max-pixels {}, {} under --min-pixels {}\n  smallest: {} ({})\n  largest: {} ({})\n",
        count_of(image_tokens_, "token"), format_count(shrunk_), processor.max_pixels, format_count(enlarged_),
        processor.min_pixels, describe_resizing(smallest_, processor), smallest_.source.name(),
        describe_resizing(largest_, processor), largest_.source.name());
}

std::string DataSummary::videos_text() const {
    if (videos_ == 0) return "";
    return fmt::format("videos: {}, with {}\n  largest: {} ({})\n", format_count(videos_),
                       count_of(video_tokens_, "token"), describe_resizing(largest_video_, *encoder_.options().images),
                       largest_video_.source.name());
}

// Plans the first steps as training on one CPU would.
std::string DataSummary::packing_text() const {
    const int64_t budget = packing_rules(batch_, Layout(), Backend::cpu).micro_tokens;
    Passes order(samples(), seed_);
    int64_t steps = 0;
    int64_t tokens = 0;
    int64_t micro_batches = 0;
    int64_t room = 0;
    int64_t padded = 0;
    for (int64_t first = 0; first < std::min(samples(), samples_packed); first += batch_.size, steps++) {
        std::vector<SampleShape> shapes;
        int64_t longest = 0;
        for (int64_t place = first; place < std::min(samples(), first + batch_.size); place++)
            longest = std::max(longest, shapes.emplace_back(SampleShape{lengths_[order.at(place)]}).tokens);
        padded += longest * std::ssize(shapes);
        const BatchPlan plan = plan_batch(std::move(shapes), 1, budget);
        tokens += plan.tokens;
        micro_batches += std::ssize(plan.micro_batches[0]);
        for (const MicroBatchShape& micro_batch : plan.micro_batches[0]) room += std::max(budget, micro_batch.tokens);
    }
    return fmt::format(
        "packing efficiency: {} of --micro-tokens {} is used, in {:.1f} micro-batches for --batch-size {}\n"
        "  Nothing is padded. In batches padded to their longest sample, {} of the tokens would be real.\n",
        percent(tokens, room), budget, static_cast<double>(micro_batches) / static_cast<double>(steps), batch_.size,
        percent(tokens, padded));
}

}  // namespace titanite
