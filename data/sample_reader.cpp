#include "data/sample_reader.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "data/chat/truncation.h"

namespace titanite {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Place, file, line, record, token)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SampleReport, warnings, where, problem, fatal)  // the remarks, which are rare

namespace {

// Reports are exchanged between every two steps, so all but their remarks travel as they lie in memory.
class Packet {
public:
    explicit Packet(std::string_view bytes) : left_(bytes) {}

    template <class T>
    static void put(std::string& bytes, const T& value) {
        bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
    }
    template <class List>
    static void put_list(std::string& bytes, const List& list) {
        put(bytes, list.size());
        bytes.append(reinterpret_cast<const char*>(list.data()), list.size() * sizeof(list[0]));
    }

    bool empty() const { return left_.empty(); }
    template <class T>
    T take() {
        T value{};
        take_bytes(&value, sizeof(T));
        return value;
    }
    template <class List>
    List take_list() {
        List list;
        list.resize(take<size_t>());
        take_bytes(list.data(), list.size() * sizeof(list[0]));
        return list;
    }

private:
    void take_bytes(void* to, size_t count) { left_.remove_prefix(left_.copy(static_cast<char*>(to), count)); }

    std::string_view left_;
};

bool can_travel(const Sample& sample) {
    return std::ranges::none_of(sample.images,
                                [](const SampleImage& image) { return image.video || image.source.bytes; });
}

void put_sample(std::string& bytes, const Sample& sample) {
    Packet::put_list(bytes, sample.input_ids);
    Packet::put_list(bytes, sample.labels);
    const auto& [labels, dense, lengths, ids] = sample.features;
    Packet::put_list(bytes, labels);
    Packet::put_list(bytes, dense);
    Packet::put_list(bytes, lengths);
    Packet::put_list(bytes, ids);
    for (const SampleImage& image : sample.images) {
        Packet::put_list(bytes, image.source.path.native());
        Packet::put(bytes, image.size);
    }
}

Sample take_sample(Packet& packet, const SampleShape& shape) {
    Sample sample = Sample::blank(shape);
    sample.input_ids = packet.take_list<std::vector<int32_t>>();
    sample.labels = packet.take_list<std::vector<int32_t>>();
    sample.features = {packet.take_list<std::vector<float>>(), packet.take_list<std::vector<float>>(),
                       packet.take_list<std::vector<int32_t>>(), packet.take_list<std::vector<int64_t>>()};
    for (SampleImage& image : sample.images) {
        image.source = fs::path(packet.take_list<std::string>());
        image.size = packet.take<ImageSize>();
    }
    return sample;
}

}  // namespace

std::string serialize(const std::vector<SampleReport>& reports, int64_t most_tokens) {
    std::string bytes;
    for (const SampleReport& report : reports) {
        const bool has_remarks = !report.where.file.empty() || !report.problem.empty();
        const bool travels = report.sample && report.shape.tokens <= most_tokens && can_travel(*report.sample);
        for (const int64_t number : {report.place, report.index, report.shape.tokens, report.shape.labels})
            Packet::put(bytes, number);
        Packet::put_list(bytes, report.shape.images);
        Packet::put(bytes, report.shape.pair);
        Packet::put(bytes, report.cut);
        Packet::put_list(
            bytes,
            has_remarks ? nlohmann::json(report).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) : "");
        Packet::put(bytes, travels);
        if (!travels) continue;
        put_sample(bytes, *report.sample);
        most_tokens -= report.shape.tokens;
    }
    return bytes;
}

std::vector<SampleReport> merge_reports(const std::vector<std::string>& serialized) {
    std::vector<SampleReport> reports;
    for (const std::string& bytes : serialized) {
        for (Packet packet(bytes); !packet.empty();) {
            SampleReport& report = reports.emplace_back();
            for (int64_t* number : {&report.place, &report.index, &report.shape.tokens, &report.shape.labels})
                *number = packet.take<int64_t>();
            report.shape.images = packet.take_list<std::vector<ImageShape>>();
            report.shape.pair = packet.take<PairShape>();
            report.cut = packet.take<bool>();
            if (const auto remarks = packet.take_list<std::string>(); !remarks.empty())
                nlohmann::json::parse(remarks).get_to(report);
            if (packet.take<bool>()) report.sample = std::make_shared<const Sample>(take_sample(packet, report.shape));
        }
    }
    std::ranges::stable_sort(reports, {}, &SampleReport::place);
    return reports;
}

Sample SampleReader::read(SampleReport& report, PackedSamples* packed, int64_t& bytes_read,
                          const SampleParts& parts) const {
    try {
        Sample sample = encoder_.encode(dataset_.read(report.index));
        bytes_read += sample.bytes_read;
        report.shape = sample.shape();
        report.cut = sample.cut;
        report.warnings = sample.warnings;
        if (!report.warnings.empty() || report.shape.labels == 0) report.where = dataset_.place(report.index);
        check_fits(sample, report.shape);
        if (packed != nullptr) packed->append(sample, processor(), bytes_read, parts);
        return sample;
    } catch (const InputError& error) {
        blame(report, error);
        return {};
    }
}

void SampleReader::blame(SampleReport& report, const InputError& error) const {
    report.where = dataset_.place(report.index);
    report.problem = error.what();
    report.fatal = dynamic_cast<const SetupError*>(&error) != nullptr;
}

int64_t SampleReader::image_tokens(const SampleShape& shape) const {
    int64_t total = 0;
    for (const ImageShape& image : shape.images)
        total += encoder_.options().images->tokens(image) * (image.repeat_token > 0 ? 2 : 1);
    return total;
}

void SampleReader::check_fits(const Sample& sample, const SampleShape& shape) const {
    const auto admits = [&](const auto& entry) { return entry.second.admits(shape); };
    if (limits_.empty() || std::ranges::any_of(limits_, admits)) return;

    const MemoryLimit& limit = limits_.rbegin()->second;
    if (!sample.features.empty())
        throw InputError("its {} ids cannot fit in memory, which has room for {}", shape.tokens, limit.tokens);
    const int64_t in_images = image_tokens(shape);
    const int64_t sides = shape.pair.rejected_tokens > 0 ? 2 : 1;  // the flags apply to each
    std::string advice = fmt::format("--max-tokens {}", limit.tokens / sides);
    if (in_images > 0) {  // the text keeps up to half the room, and the images share the rest
        const int64_t text = std::min(shape.tokens - in_images, limit.tokens / 2);
        const double each =
            1 + limit.patch_weight * static_cast<double>(shape.patches()) / static_cast<double>(in_images);
        const double room = static_cast<double>(limit.tokens - text) / each;
        advice = flags_to_shrink(sample, static_cast<int64_t>(room) / sides, encoder_);
        if (advice.empty()) advice = "fewer images or frames";
        if (text < shape.tokens - in_images) advice += fmt::format(" with --max-tokens {}", text / sides);
    }
    if (shape.labels + 1 == shape.tokens)  // a document
        advice += fmt::format(" or, to lose none of the text, --seq-len {}", limit.tokens);
    throw InputError("its {} tokens cannot fit in memory; {} would do, and so may --cp or a GPU's --offload{}",
                     shape.tokens, advice,
                     limits_.contains(Recompute::full) ? "" : " or, in training, --recompute auto");
}

}  // namespace titanite
