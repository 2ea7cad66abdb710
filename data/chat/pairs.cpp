#include "data/chat/pairs.h"

#include "core/checksum.h"
#include "core/random.h"
#include "data/media/video.h"

namespace titanite {
namespace {

bool is_blank(const std::string& text) { return text.find_first_not_of(" \t\r\n") == text.npos; }

void check_answer(const Record& side, const char* name) {
    if (!side.completion && (side.turns.empty() || side.turns.back().role != Role::assistant))
        throw InputError("the pair's {} side does not end with an answer; add an assistant turn", name);
    const auto says_nothing = [](const Turn& turn) {
        return !turn.fields.contains("tool_calls") && std::ranges::all_of(turn.parts, is_blank, &Part::text);
    };
    if (side.completion ? is_blank(*side.completion) : says_nothing(side.turns.back()))
        throw InputError("the pair's {} answer is empty; remove the record", name);
}

// Uncompressed pictures can agree in all but their middle, so only a video's file is sampled.
std::string fingerprint_source(const SampleImage& image) {
    const Media& source = image.source;
    if (source.bytes) return Checksum().add(*source.bytes).text();
    const int64_t budget = image.video && image.video->is_file() ? 4 << 20 : int64_t{1} << 40;
    return fingerprint({source.path}, budget) + source.path.filename().string();
}

std::vector<uint64_t> hash_images(const Sample& side) {
    std::vector<uint64_t> hashes;
    std::string source;
    for (const SampleImage& image : side.images) {
        if (image.pair == 0 || !image.video->is_file()) source = fingerprint_source(image);
        hashes.push_back(
            Random(0, fmt::format("{} {} {}", source, image.grid.rows, image.grid.columns)).bits(image.pair));
    }
    return hashes;
}

template <class T>
uint64_t hash_list(uint64_t before, const std::vector<T>& list) {
    return Random(before, {reinterpret_cast<const char*>(list.data()), list.size() * sizeof(T)}).bits(list.size());
}

}  // namespace

std::vector<std::string> check_answers(const Record& pair) {
    check_answer(pair, "chosen");
    check_answer(*pair.rejected, "rejected");
    const auto is_same = [](const Turn& a, const Turn& b) {
        return a.role == b.role && a.fields == b.fields &&
               std::ranges::equal(a.parts, b.parts, {}, &Part::text, &Part::text);
    };
    const auto prompt_of = [](const Record& side) {
        return std::span(side.turns).first(std::max<size_t>(side.turns.size(), 1) - 1);
    };
    if (std::ranges::equal(prompt_of(pair), prompt_of(*pair.rejected), is_same)) return {};
    return {"the pair's sides differ before their last answers, and only those are scored"};
}

Sample join_sides(Sample chosen, Sample rejected) {
    const std::vector<uint64_t> chosen_images = hash_images(chosen), rejected_images = hash_images(rejected);
    if (chosen.input_ids == rejected.input_ids && chosen_images == rejected_images) {
        throw InputError("the pair's two sides are equal{}", chosen.cut + rejected.cut > 0
                                                                 ? " as far as --max-tokens keeps them; raise that"
                                                                 : ", so it shows no preference; remove the record");
    }
    const SampleShape second = rejected.shape();
    if (chosen.shape().labels == 0 || second.labels == 0)
        throw InputError("an answer of the pair has no supervised token; remove the record");

    Sample pair = std::move(chosen);
    const int64_t start = std::ssize(pair.input_ids);
    size_t shared = 0;
    while (shared < std::min(pair.images.size(), rejected.images.size()) &&
           chosen_images[shared] == rejected_images[shared])
        shared++;
    for (size_t i = 0; i < rejected.images.size(); i++) {
        SampleImage& image = rejected.images[i];
        image.first_token += start;
        if (i < shared) pair.images[i].repeat_token = image.first_token;
        if (i >= shared) pair.images.push_back(std::move(image));
    }
    std::ranges::copy(rejected.input_ids, std::back_inserter(pair.input_ids));
    std::ranges::copy(rejected.labels, std::back_inserter(pair.labels));
    for (std::string& warning : rejected.warnings) {
        if (std::ranges::count(pair.warnings, warning) == 0) pair.warnings.push_back(std::move(warning));
    }
    pair.cut += rejected.cut;
    pair.bytes_read += rejected.bytes_read;
    const uint64_t of_text = hash_list(hash_list(start, pair.input_ids), pair.labels);
    pair.pair = {second.tokens, second.labels, hash_list(hash_list(of_text, chosen_images), rejected_images)};
    return pair;
}

}  // namespace titanite
