#include "data/sample_reader.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/chat/truncation.h"

namespace titanite {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ImageShape, rows, columns, first_token)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SampleShape, tokens, labels, images)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Place, file, line, record, token)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SampleReport, place, index, shape, cut, warnings, where, problem, fatal)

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

Sample SampleReader::read(SampleReport& report, PackedSamples* pack, int64_t& bytes_read,
                          const SampleParts& parts) const {
    try {
        Sample sample = encoder_.encode(dataset_.read(report.index));
        bytes_read += sample.bytes_read;
        report.shape = sample.shape();
        report.cut = sample.cut;
        report.warnings = sample.warnings;
        if (!report.warnings.empty() || report.shape.labels == 0) report.where = dataset_.place(report.index);
        check_fits(sample, report.shape);
        if (pack != nullptr) pack->append(sample, processor(), bytes_read, parts);
        return sample;
    } catch (const InputError& error) {
        report.where = dataset_.place(report.index);
        report.problem = error.what();
        report.fatal = dynamic_cast<const SetupError*>(&error) != nullptr;
        return {};
    }
}

int64_t SampleReader::image_tokens(const SampleShape& shape) const {
    int64_t total = 0;
    for (const Grid& grid : shape.images) total += encoder_.options().images->tokens(grid);
    return total;
}

void SampleReader::check_fits(const Sample& sample, const SampleShape& shape) const {
    const int64_t in_images = image_tokens(shape);
    if (limit_.admits(shape.tokens, in_images)) return;

    std::string advice = fmt::format("--max-tokens {}", limit_.tokens - limit_.tower_cost(in_images));
    if (in_images > 0) {  // the text keeps up to half the room, and the images share the rest
        const int64_t text = std::min(shape.tokens - in_images, limit_.tokens / 2);
        const double room = static_cast<double>(limit_.tokens - text) / (1 + limit_.image_weight);
        advice = flags_to_shrink(sample, static_cast<int64_t>(room), encoder_);
        if (advice.empty()) advice = "fewer images or frames";
        if (text < shape.tokens - in_images) advice += fmt::format(" with --max-tokens {}", text);
    }
    if (shape.labels + 1 == shape.tokens)  // a document
        advice += fmt::format(" or, to lose none of the text, --seq-len {}", limit_.tokens);
    throw InputError(
        "its {} tokens cannot fit in memory; {} would do, and so may --cp or, in training, --recompute full",
        shape.tokens, advice);
}

}  // namespace titanite
