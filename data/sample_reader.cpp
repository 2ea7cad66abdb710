#include "data/sample_reader.h"

#include <nlohmann/json.hpp>

#include "core/error.h"

namespace titanite {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Grid, rows, columns)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SampleShape, tokens, labels, images)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SampleReport, place, index, shape, cut, warnings, problem, fatal)

std::string serialize(const std::vector<SampleReport>& reports) {
    return nlohmann::json(reports).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::vector<SampleReport> merge_reports(const std::vector<std::string>& serialized) {
    std::vector<SampleReport> reports;
    for (const std::string& text : serialized) {
        for (const nlohmann::json& report : nlohmann::json::parse(text)) reports.push_back(report.get<SampleReport>());
    }
    std::sort(reports.begin(), reports.end(), [](const auto& a, const auto& b) { return a.place < b.place; });
    return reports;
}

Sample SampleReader::read(SampleReport& report, PackedSamples* pack, int64_t& bytes_read) const {
    try {
        Sample sample = encoder_.encode(dataset_.read(report.index));
        bytes_read += sample.bytes_read;
        report.shape = sample.shape();
        report.cut = sample.cut;
        report.warnings = sample.warnings;
        check_fits(report.shape);
        const auto& processor = encoder_.options().images;
        if (pack != nullptr) pack->append(sample, processor ? &*processor : nullptr, bytes_read);
        return sample;
    } catch (const InputError& error) {
        report.problem = error.what();
        report.fatal = dynamic_cast<const ChatFormatError*>(&error) != nullptr;
        return {};
    }
}

void SampleReader::check_fits(const SampleShape& shape) const {
    const auto& processor = encoder_.options().images;
    int64_t image_tokens = 0;
    for (const Grid grid : shape.images) image_tokens += processor->tokens(grid);
    const auto image_cost = static_cast<int64_t>(limit_.image_weight * static_cast<double>(image_tokens));
    if (shape.tokens + image_cost <= limit_.tokens) return;

    const int64_t room_for_images = limit_.tokens - (shape.tokens - image_tokens);
    const auto tokens_for_each =
        static_cast<int64_t>(room_for_images / (1 + limit_.image_weight) / std::max<size_t>(1, shape.images.size()));
    std::string advice = fmt::format("--max-tokens {}", limit_.tokens - image_cost);
    if (image_tokens > 0 && (tokens_for_each > 0 || image_tokens + image_cost >= limit_.tokens)) {
        const int64_t side = processor->patch * processor->merge;
        advice = fmt::format("--max-pixels {}", std::max<int64_t>(1, tokens_for_each) * side * side);
        if (tokens_for_each <= 0) advice += fmt::format(" with --max-tokens {}", limit_.tokens / 2);
    }
    throw InputError("its {} tokens cannot fit in memory; {} would do", shape.tokens, advice);
}

}  // namespace titanite
