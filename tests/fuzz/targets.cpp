// libFuzzer targets for the parsers of files that users bring. `--target=NAME` picks one.
// An InputError is a right answer to any input. Any other exception, a broken EXPECT or a sanitizer's report is a
// fault.
#include <unistd.h>

#include <cstdlib>
#include <map>

#include "core/safetensors.h"
#include "data/chat/encoder.h"
#include "data/dataset.h"
#include "data/media/image_formats.h"
#include "data/tokenizer/unicode.h"

namespace titanite {
namespace {

fs::path scratch;

fs::path as_file(const char* name, std::string_view bytes) {
    write_file(scratch / name, bytes);
    return scratch / name;
}

// Takes what comes before the next zero byte, so that one input can hold several texts.
std::string_view take_text(std::string_view& bytes) {
    const std::string_view text = bytes.substr(0, bytes.find('\0'));
    bytes.remove_prefix(std::min(bytes.size(), text.size() + 1));
    return text;
}

template <class Action>
void try_to(const Action& action) {
    try {
        action();
    } catch (const InputError& error) {
        EXPECT(*error.what() != '\0');
    }
}

// --- Data files

const Encoder& vision_encoder() {
    static const Encoder encoder = [] {
        const fs::path model = "tests/fixtures/vl-video/model";
        const Tokenizer tokenizer(model);
        return Encoder(model, {.max_tokens = 600,
                               .vocabulary = tokenizer.size(),
                               .images = ImageProcessor::load(model, {}),
                               .image_token = *tokenizer.find(marker::image_pad),
                               .vision_start_token = *tokenizer.find(marker::vision_start),
                               .vision_end_token = *tokenizer.find(marker::vision_end)});
    }();
    return encoder;
}

// A mutated path could name any file on the machine, so every picture is one of ours, and no ffmpeg runs.
Record with_own_pictures(Record record) {
    const fs::path picture = "tests/fixtures/vl-video/videos/two-0.png";
    for (Turn& turn : record.turns) {
        for (Part& part : turn.parts) {
            if (!part.image.bytes) part.image = picture;
            if (!part.video) continue;
            const std::vector<Media> frames(std::max<size_t>(part.video->frames.size(), 1), picture);
            part.video = std::make_shared<VideoSource>(VideoSource{{}, frames, part.video->fps});
        }
    }
    return record;
}

// From a file's bytes to its first samples.
void read_samples(const fs::path& file, std::optional<int64_t> seq_len) {
    const Encoder& encoder = vision_encoder();
    std::optional<Joining> joining;
    const auto alone = [](std::string_view mine) { return std::vector{std::string(mine)}; };
    if (seq_len) joining = {.seq_len = *seq_len, .encoder = &encoder, .exchange = alone};
    const Dataset dataset({file}, {}, joining);
    for (int64_t index = 0; index < std::min<int64_t>(dataset.size(), 4); index++) {
        EXPECT(!dataset.place(index).text().empty());
        try_to([&] {
            const Sample sample = encoder.encode(with_own_pictures(dataset.read(index)));
            EXPECT(sample.labels.size() == sample.input_ids.size());
            for (const int32_t id : sample.input_ids) EXPECT(id >= 0 && id < encoder.options().vocabulary);

            // No text may pass for a picture's token.
            int64_t placeholders = 0;
            for (const char* pad : {marker::image_pad, marker::video_pad})
                placeholders +=
                    std::count(sample.input_ids.begin(), sample.input_ids.end(), encoder.tokenizer().find(pad));
            for (const SampleImage& image : sample.images) placeholders -= encoder.options().images->tokens(image.grid);
            EXPECT(placeholders == 0 || seq_len);
        });
    }
}

// One input in four is joined and cut, as by --seq-len, and one in three is named as a spreadsheet is.
void fuzz_records(std::string_view bytes) {
    read_samples(as_file(bytes.size() % 3 == 0 ? "data.csv" : "data", bytes),
                 bytes.size() % 4 == 0 ? std::optional(7) : std::nullopt);
}

// The header's unused part is put in here, so that no mutation is wasted on it.
void fuzz_shards(std::string_view bytes) {
    constexpr size_t used = 12;
    std::string shard(bytes);
    if (shard.size() >= used) shard.insert(used, TokenShard::header_bytes - used, '\0');
    read_samples(as_file("shard.bin", shard), 2 + bytes.size() % 23);
}

// --- Weights

void fuzz_safetensors(std::string_view bytes) {
    const SafetensorsFile file = SafetensorsFile::open(as_file("model.safetensors", bytes));
    for (const auto& entry : file.tensors()) {
        EXPECT(entry.second.offset + entry.second.bytes() <= std::ssize(bytes));
        if (!entry.second.is_float()) continue;
        std::vector<float> values(entry.second.size());
        file.read(entry.first, 0, values);
    }
}

// --- Images

// libexif parses the tags. Ours are the walks through JPEG, PNG and WebP that find them, and the turning.
void fuzz_exif(std::string_view bytes) {
    const fs::path path = as_file("image", bytes);
    int64_t bytes_read = 0;
    const ImageSize size = read_image_size(path, bytes_read);
    EXPECT(size.width > 0 && size.height > 0);
    if (size.width * size.height > 1 << 16) return;
    const Image image = read_image(path, bytes_read);
    EXPECT(image.size == size && std::ssize(image.rgb) == 3 * size.width * size.height);

    const ImageProcessor processor{4, 2, 2, 64, 1024};
    const Grid grid = processor.grid_for(size);
    std::vector<uint8_t> patches(grid.patches() * processor.patch_bytes());
    processor.write_patches(image, grid, patches);
}

// --- Tokenizers

std::string round_trip(const Tokenizer& tokenizer, std::string_view text) {
    std::string decoded;
    for (const int32_t id : tokenizer.encode(text)) {
        EXPECT(id >= 0 && id < tokenizer.size());
        decoded += tokenizer.decode(id);
    }
    return decoded;
}

void fuzz_tokenizer(std::string_view text) {
    static const Tokenizer llama("tests/fixtures/llama/model"), qwen("tests/fixtures/qwen3/model");
    EXPECT(round_trip(llama, text) == text);
    EXPECT(to_nfc(round_trip(qwen, text)) == to_nfc(text));
}

void fuzz_tokenizer_files(std::string_view bytes) {
    as_file("tokenizer.json", take_text(bytes));
    as_file("tokenizer_config.json", take_text(bytes));
    round_trip(Tokenizer(scratch), bytes);
}

// --- Templates

bool is_utf8(std::string_view text) {
    return Json(text).dump(-1, ' ', false, Json::error_handler_t::ignore) ==
           Json(text).dump(-1, ' ', false, Json::error_handler_t::replace);
}

void fuzz_template(std::string_view text) {
    static const Tokenizer tokenizer("tests/fixtures/qwen3/model");
    static const Record record =
        read_record(Json::parse(R"({"tools": [{"name": "f", "x": [1.5, null, true]}], "messages": [
        {"role": "user", "content": "<|video_pad|> é"}, {"role": "assistant", "content": "<think>a</think>b"},
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]}, {"role": "tool", "content": "c"}]})"),
                    {});
    Messages messages(record, {}, {});
    const jinja::Text result = jinja::Template(text, "fuzzed").render(messages.variables, 100'000);  // quick to fail
    EXPECT(is_utf8(result.bytes()));
    for (const ChatPiece& piece :
         ChatTemplate({std::string(text), "fuzzed"}, tokenizer, {}).render(record, {}).pieces) {
        for (const Extent& range : piece.supervised) EXPECT(range.count > 0 && range.end() <= std::ssize(piece.text));
    }
}

void (*target)(std::string_view) = nullptr;

}  // namespace
}  // namespace titanite

extern "C" int LLVMFuzzerInitialize(int* count, char*** words) {
    using namespace titanite;
    const std::map<std::string, void (*)(std::string_view)> targets{
        {"records", fuzz_records},   {"shards", fuzz_shards},       {"safetensors", fuzz_safetensors},
        {"exif", fuzz_exif},         {"tokenizer", fuzz_tokenizer}, {"tokenizer-files", fuzz_tokenizer_files},
        {"template", fuzz_template},
    };
    for (const std::string word : std::span(*words, *count)) {
        if (word.starts_with("--target=")) target = targets.at(word.substr(word.find('=') + 1));
    }
    std::string folder = fs::temp_directory_path() / "titanite-fuzz-XXXXXX";
    EXPECT(target != nullptr && mkdtemp(folder.data()) != nullptr);
    scratch = folder;
    return std::atexit([] { fs::remove_all(scratch); });
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t count) {
    titanite::try_to([&] { titanite::target({bytes, count}); });
    return 0;
}
